"""Runs on a real Slurm cluster: jobs that are refused, wait or are cancelled, and nodes that fail."""

import json
import signal
from pathlib import Path

from tests.cluster import MARKS
from tests.cluster.faults import LAUNCH, docker_site, endless, failure, training
from tests.support import repro, run, wait_for, write_case, write_site

pytestmark = MARKS


def test_a_venv_on_two_nodes_takes_case_text_as_text(slurm):
    text = "$(touch pwned) `touch pwned` '; touch pwned; ' \"\n#SBATCH --hold"
    case = write_case(variants={"only": {}}, invariants=[], nodes=2, title=text, env={"NCCL_NOTE": text, "OTHER": "1"})
    out = Path("a b'$(touch pwned);\"")

    result = repro("run", case, "--site", write_site(launcher="slurm", gpus_per_node=0), "--out", out)

    assert result.returncode == 0, result.stdout
    variables = json.loads((out / "records/only/values/rank-2/environment.json").read_text())["variables"]
    assert (variables["NCCL_NOTE"], "OTHER" in variables) == (text, False)
    assert list(Path().rglob("pwned")) == []


def test_a_job_that_can_never_be_scheduled(slurm):
    run(endless(nodes=3), "--site", write_site(launcher="slurm"), "--scale", "cpu")

    kind, _, message = failure(trained=False)
    assert kind == "not_run"
    assert "can never schedule" in message
    assert "for 3 nodes: Partition" in message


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
        wait_for(lambda: slurm("sinfo", "-h", "-n", "n2", "-o", "%T") == "idle")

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
