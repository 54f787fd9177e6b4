"""`repro doctor --site` on real Docker and Slurm sites: sound ones, and ones with a planted fault."""

import json
from pathlib import Path

import pytest

from tests.cluster import MARKS
from tests.stack import planted
from tests.support import repro, write_site

pytestmark = MARKS


@pytest.fixture
def in_docker(dockerd, gpu_base):
    return {"runtime": "docker", "base_image": gpu_base, "ulimits": {"memlock": None}}


def doctor(*options, **site):
    """Check two nodes of one rank each. Return the exit code, and the findings by check and by the node's number."""
    result = repro("doctor", "--site", write_site(**site), "--nodes=2", "--ranks-per-node=1", "--json", *options)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)["site"]
    assert report["ok"] == (result.returncode == 0) == (report["folder"] is None) == (not list(Path().glob("runs/*")))
    return result.returncode, {(row["check"], row["node"].split(" (")[0]): row for row in report["findings"]}


def failed(findings):
    """Return the detail of each check that failed. Every one must come with a remedy."""
    failures = {key: row for key, row in findings.items() if row["result"] == "failed"}
    assert all(row["remedy"] for row in failures.values())
    return {key: row["detail"] for key, row in failures.items()}


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_a_sound_site_passes(in_docker, slurm, launcher):
    code, findings = doctor("--rehearse", **in_docker, launcher=launcher)

    assert (code, failed(findings)) == (0, {})
    passed = {check for (check, node), row in findings.items() if (node, row["result"]) == ("node 1", "ok")}
    assert passed >= {"start", "shared memory", "caches", "compiler", "network", "all-reduce"}
    assert [findings[check, "node 1"]["result"] for check in ("driver", "GPUs", "transport")] == 3 * ["not checked"]


def test_an_image_is_checked_with_whichever_stack_it_has_unless_a_case_is_named(in_docker):
    built = repro("image", "thunder-866", "--site", write_site(**in_docker))
    site = {"runtime": "docker", "image": built.stdout.strip()}
    assert doctor(**site)[0] == 0

    result = repro("doctor", "--site", write_site(**site), "--case=thunder-1176")

    assert (result.returncode, "was built for another stack" in " ".join(result.stdout.split())) == (3, True)


def test_one_job_names_little_shared_memory_little_locked_memory_and_a_cache_that_cannot_be_written(in_docker):
    options = ["--ipc=private", "--device=/dev/null:/dev/infiniband/uverbs0", "--tmpfs=/scratch:noexec"]
    env = {"TRITON_CACHE_DIR": "/proc/cache", "TORCHINDUCTOR_CACHE_DIR": "/scratch"}

    code, findings = doctor(
        "--rehearse", **in_docker | {"ulimits": {"memlock": 65536}}, options={"docker": options}, env=env
    )

    details = failed(findings)
    assert (code, {check for check, _ in details}) == (3, {"shared memory", "locked memory", "caches"})
    assert "/dev/shm has 67.1 MB free" in details["shared memory", "node 1"]
    assert "InfiniBand" in details["locked memory", "node 0"]
    assert "/proc/cache cannot be written" in details["caches", "node 1"]
    assert "/scratch is on a disk that is mounted noexec" in details["caches", "node 1"]


def test_nodes_that_cannot_reach_each_other(in_docker):
    code, findings = doctor(**in_docker, options={"docker": ["--env=GLOO_SOCKET_IFNAME=lo"]})

    assert (code, {check for check, _ in failed(findings)}) == (3, {"network"})
    assert findings["all-reduce", "node 0"]["result"] == "not checked"


def test_a_docker_daemon_with_no_gpu_runtime(in_docker):
    code, findings = doctor(**in_docker, gpus_per_node=2)

    ((check, node), detail), *_ = failed(findings).items()
    assert (code, check, node.startswith("node "), "NVIDIA Container Toolkit" in detail) == (3, "start", True, True)


def test_an_image_that_the_nodes_cannot_get(dockerd, slurm, registry):
    code, findings = doctor(runtime="docker", launcher="slurm", gpus_per_node=0, image=f"{registry}/absent:1")

    ((check, node), detail), *_ = failed(findings).items()
    assert (code, check, node.startswith("node "), "absent:1" in detail) == (3, "start", True, True)


def test_nodes_with_no_driver_and_without_the_sites_interface(slurm):
    code, findings = doctor(launcher="slurm", env={"NCCL_SOCKET_IFNAME": "ib7"})

    details = failed(findings)
    assert (code, {check for check, _ in details}) == (3, {"driver", "network"})
    assert details["driver", "node 1"] == "the ranks see no NVIDIA driver"
    assert details["network", "node 1"].startswith("NCCL_SOCKET_IFNAME is ib7, and the node has only lo")


def test_a_wrong_sum_on_one_node(slurm):
    code, findings = doctor(launcher="slurm", gpus_per_node=0, env=planted("corrupt_all_reduce", PLANT_RANK="1"))

    assert (code, failed(findings)) == (3, {("all-reduce", "node 1"): "1 of 65536 sums are wrong on rank 1"})


def test_a_partition_that_does_not_exist(slurm):
    code, findings = doctor(launcher="slurm", gpus_per_node=0, options={"sbatch": ["--partition=absent"]})

    assert (code, "invalid partition" in failed(findings)["start", "the site"]) == (3, True)
