"""What the Slurm launcher makes of a waiting job, and of a node that could not start. Slurm's answers are canned."""

from pathlib import Path

import pytest

from repro.launch.agent.causes import last_error, with_remedy
from repro.launch.launchers.slurm import SlurmNodes
from repro.utils.errors import CannotRun
from tests.stand_ins import PYXIS_FAILURE, put_on_path, slurm_request

ROOMY = "PartitionName=p MaxNodes=UNLIMITED MinNodes=0 TotalNodes=4"


def waiting_job(monkeypatch, reason, partition=ROOMY, partitions="p"):
    squeue = f"echo 'PENDING|{reason}||{partitions}'"
    put_on_path(monkeypatch, sbatch="echo 7", squeue=squeue, scontrol=f"echo {partition}")
    nodes = SlurmNodes(slurm_request())
    nodes.start()
    return nodes


@pytest.mark.parametrize(
    ("reason", "partitions"), [("InvalidAccount", "p"), ("PartitionNodeLimit", "p"), ("PartitionConfig", "small,p")]
)
def test_a_job_keeps_waiting_for_a_reason_that_can_clear(monkeypatch, reason, partitions):
    assert waiting_job(monkeypatch, reason, partitions=partitions).queued() == f"Slurm job 7 is waiting ({reason})"


@pytest.mark.parametrize(
    ("reason", "partition"),
    [
        ("PartitionNodeLimit", "MaxNodes=1 MinNodes=0 TotalNodes=4"),
        ("PartitionNodeLimit", "MaxNodes=UNLIMITED MinNodes=3 TotalNodes=4"),
        ("PartitionNodeLimit", "MaxNodes=UNLIMITED MinNodes=0 TotalNodes=1"),
        ("PartitionTimeLimit", ROOMY),
        ("QOSMaxGRESPerJob", ROOMY),
    ],
)
def test_a_job_beyond_a_limit_is_given_up(monkeypatch, reason, partition):
    with pytest.raises(CannotRun, match=f"can never schedule job 7.*: {reason}"):
        waiting_job(monkeypatch, reason, partition).queued()


def test_a_task_that_never_ran_is_found_in_the_log_of_srun():
    lines = ["srun: error: n[1,3-4]: tasks 0,2-3: Exited with exit code 1", "srun: error: n5: task 4: Terminated"]
    Path("launch.log").write_text("\n".join(lines))
    nodes = SlurmNodes(slurm_request())

    assert [node for node in range(5) if nodes.failed_start(node)] == [0, 2, 3]


@pytest.mark.parametrize(
    ("step", "quoted", "cause"),
    [
        (
            "failed to import docker image",
            ["[ERROR] URL https://registry.example/v2/repro/manifests/1 returned error code: 401 Unauthorized"],
            "URL https://registry.example/v2/repro/manifests/1 returned error code: 401 Unauthorized; check the "
            "image's name, and put the registry's login in enroot's .credentials file, since enroot ignores "
            "`docker login`",
        ),
        (
            "container start failed with error code: 1",
            [
                "[WARN] Kernel module nvidia_uvm is not loaded.",
                "nvidia-container-cli: initialization error: nvml error: driver not loaded",
                "[ERROR] /etc/enroot/hooks.d/98-nvidia.sh exited with return code 1",
            ],
            "nvidia-container-cli: initialization error: nvml error: driver not loaded; "
            "/etc/enroot/hooks.d/98-nvidia.sh exited with return code 1; the node has no working GPU driver",
        ),
        ("failed to create container filesystem", ["mkdir: Permission denied"], "mkdir: Permission denied"),
    ],
)
def test_a_failure_of_pyxis_keeps_enroots_reason(step, quoted, cause):
    log = PYXIS_FAILURE.format(step=step, quoted="\n".join(f"slurmstepd: error: pyxis:     {line}" for line in quoted))
    assert with_remedy(last_error(log)) == f"pyxis: {step}: {cause}"


@pytest.mark.parametrize(
    ("log", "error"),
    [
        ("docker: Error response from daemon: no such image\n\nRun 'docker run --help' for more\n", "no such image"),
        ("pyxis: imported docker image: a\nTraceback\nKeyError: 1\nWARNING: late\n", "KeyError: 1"),
        ("", ""),
    ],
)
def test_any_other_log_gives_dockers_error_or_its_last_line(log, error):
    assert last_error(log) == error


@pytest.mark.parametrize("error", ['could not select device driver ""', "failed to discover GPU vendor from CDI"])
def test_a_missing_gpu_runtime_is_named_in_the_words_of_old_and_new_docker(error):
    assert with_remedy(error).startswith("its Docker daemon has no GPU runtime")
