"""Runs on a real Slurm cluster: jobs that are refused, wait or are cancelled, and nodes that fail."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cluster import MARKS
from tests.cluster.daemons import need_programs
from tests.cluster.faults import LAUNCH, docker_site, endless, failure, training
from tests.support import repro, run, wait_for, write_case, write_site

pytestmark = MARKS


def test_a_venv_on_two_nodes_takes_case_text_as_text(slurm):
    text = "$(touch pwned) `touch pwned` '; touch pwned; ' \"\n#SBATCH --hold"
    case = write_case(variants={"only": {}}, invariants=[], nodes=2, title=text, env={"NCCL_NOTE": text, "OTHER": "1"})
    out = Path("a b'$(touch pwned);\"")
    site = write_site(launcher="slurm", gpus_per_node=0, options={"sbatch": ["--export=NONE"]})

    result = repro("run", case, "--site", site, "--out", out, NCCL_OF_THE_SHELL="1")

    assert result.returncode == 0, result.stdout
    variables = json.loads((out / "records/only/values/rank-2/environment.json").read_text())["variables"]
    assert (variables["NCCL_NOTE"], "OTHER" in variables) == (text, False)
    assert "NCCL_OF_THE_SHELL" not in variables
    assert list(Path().rglob("pwned")) == []


def test_a_job_for_more_nodes_than_there_are(slurm):
    run(endless(nodes=3), "--site", write_site(launcher="slurm"), "--scale", "cpu")

    kind, _, message = failure(trained=False)
    assert kind == "not_run"
    # Slurm 22.05 queues such a job, and 24.11 refuses it.
    assert re.search("can never schedule .* for 3 nodes: Partition|refused a job for 3 nodes", message)


def test_a_job_beyond_the_partitions_limit_is_given_up(slurm):
    slurm("scontrol", "create", "partitionname=small", "nodes=n1,n2", "maxnodes=1")
    site = write_site(launcher="slurm", options={"sbatch": ["--partition=small"]}, deadlines={"queue": 60})
    try:
        run(endless(), "--site", site, "--scale", "cpu")
    finally:
        slurm("scontrol", "delete", "partitionname=small")

    assert re.search("can never schedule .* for 2 nodes: Partition", failure(trained=False)[2])


def test_a_plugin_that_fails_on_one_node_is_reported_at_once_with_its_reason(slurm):
    need_programs("cc")
    major, minor, patch = map(int, re.findall(r"\d+", slurm("srun", "--version"))[:3])
    plugin, source = Path("failing.so").resolve(), Path(__file__).with_name("failing_plugin.c")
    version = f"-DSLURM_VERSION={major << 16 | minor << 8 | patch}"
    subprocess.run(["cc", "-shared", "-fPIC", version, "-o", plugin, source], check=True)
    (plugins := slurm.conf.with_name("plugstack.conf")).write_text(f"required {plugin}\n")
    try:
        run(endless(), "--site", write_site(launcher="slurm", deadlines={"start": 60}), "--scale", "cpu")
    finally:
        plugins.unlink()

    kind, node, message = failure(trained=False)
    assert (kind, node) == ("node_failed", "node 1 (n2)")
    assert re.fullmatch("it could not start: pyxis: failed to import docker image: URL .* `docker login`", message)


@pytest.mark.parametrize(
    ("site", "says"),
    [({"options": {"sbatch": ["--partition=gpuu"], "rehearsal": ["--partition=p"]}}, "gpuu"), ({}, "--gres=gpu:9")],
)
def test_a_rehearsal_fails_if_slurm_would_refuse_the_real_job(slurm, site, says):
    site = write_site(launcher="slurm", gpus_per_node=9, **site)

    result = repro("doctor", "--site", site, "--rehearse", "--json")

    detail = json.loads(result.stdout)["site"]["findings"][0]["detail"]
    assert (result.returncode, "could not schedule the real job" in detail, says in detail) == (3, True, True)


def test_gpus_that_cannot_be_used_cost_only_one_job(slurm):
    code, verdict = run("thunder-866", "--site", write_site(launcher="slurm"), "--scale=full", "--ranks-per-node=1")

    assert (code, "finds no GPU" in verdict["failures"]["eager"]["message"]) == (3, True)
    assert verdict["failures"]["thunder"]["kind"] == "not_run"


def test_a_job_that_slurm_refuses(slurm):
    run(endless(), "--site", write_site(launcher="slurm", options={"sbatch": ["--partition=absent"]}), "--scale", "cpu")

    assert "invalid partition" in failure(trained=False)[2]


def test_a_job_that_waits_past_the_deadline(slurm):
    site = write_site(launcher="slurm", options={"sbatch": ["--hold"]}, deadlines={"queue": 2})

    run(endless(), "--site", site, "--scale", "cpu", SQUEUE_PARTITION="other")

    assert "is waiting (JobHeldUser), and the site's queue deadline of 2 s has passed" in failure(trained=False)[2]


def test_scancel_ends_the_whole_run(dockerd, slurm):
    case = endless(variants={"only": {}, "next": {}})
    with training(case, docker_site(launcher="slurm")):
        slurm("scancel", job := slurm.jobs()[0])

    kind, node, message = failure()
    assert (kind, node) == ("node_failed", "the allocation (n1,n2)")
    assert message == f"Slurm job {job} was cancelled"
    assert not Path("out/records/next/values/job.sbatch").exists()


def test_a_node_that_slurm_takes_down(slurm):
    try:
        with training(endless(), write_site(launcher="slurm")):
            slurm("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    finally:
        slurm("scontrol", "update", "nodename=n2", "state=resume")
        wait_for(lambda: slurm.is_idle("n2"), 60)

    assert failure() == ("node_failed", "node 1 (n2)", "Slurm says that it is down")


def test_a_folder_that_slurm_would_misread_is_refused(slurm):
    result = repro(
        "run", endless(), "--site", write_site(launcher="slurm"), "--scale", "cpu", "--out", "p%jq", "--json"
    )
    assert (result.returncode, "as a pattern" in result.stdout) == (3, True)


def test_a_killed_node(dockerd, slurm):
    with training(endless(), docker_site(launcher="slurm")):
        dockerd("kill", dockerd.node(1))

    assert failure() == ("node_failed", "node 1 (n2)", "it was killed (SIGKILL)")


def test_a_paused_node(dockerd, slurm):
    with training(endless(), docker_site(launcher="slurm")):
        dockerd("pause", dockerd.node(1))

    assert failure() == ("node_failed", "node 1 (n2)", "it has been silent for 10 s")


def test_ctrl_c(dockerd, slurm):
    with training(endless(), docker_site(launcher="slurm")) as host:
        host.send_signal(signal.SIGINT)

    assert host.returncode == 130
    assert failure() == ("not_run", None, "the run was interrupted")


def test_a_container_gets_only_the_jobs_gpus(dockerd, slurm):
    site = docker_site(launcher="slurm", ulimits={"memlock": None})

    run(endless(gpus_per_node=2), "--site", site)

    assert "#SBATCH --gres=gpu:2\n" in (LAUNCH / "job.sbatch").read_text()
    assert failure(trained=False)[2].startswith("its Docker daemon has no GPU runtime"), (
        "so Docker understood the request"
    )


def test_doctor_finds_them(dockerd, slurm):
    doctor = json.loads(repro("doctor", "--json").stdout)

    assert [name for name, runtime in doctor["runtimes"].items() if runtime["available"]] == ["venv", "docker"]
    assert [name for name, launcher in doctor["launchers"].items() if launcher["available"]] == ["local", "slurm"]
    assert "no pyxis" in doctor["runtimes"]["pyxis"]["detail"]
