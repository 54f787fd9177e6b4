"""Scale `full` on virtual GPUs, in containers and under Slurm, and an image that brings its own virtual GPU.

Each node has two ranks, or as many as $REPRO_TEST_RANKS says. A real node has eight.
"""

import json
import os
from pathlib import Path

import pytest

from tests.cluster import MARKS
from tests.cluster.faults import docker_site, endless, training
from tests.support import NEWEST, repro, run, write_site

pytestmark = MARKS
RANKS = int(os.environ.get("REPRO_TEST_RANKS", 2))
LAUNCH = Path("out/records/thunder/values")
NO_MEMLOCK = {"memlock": None}  # A nested Docker daemon may not be allowed to lift it.


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_thunder_866_rehearses_on_two_nodes(dockerd, slurm, gpu_base, launcher):
    site = write_site(runtime="docker", launcher=launcher, base_image=gpu_base, ulimits=NO_MEMLOCK)

    code, verdict = run("thunder-866", "--site", site, "--rehearse", "--nodes=2", f"--ranks-per-node={RANKS}")

    assert (code, verdict["status"], verdict["scale"], verdict["cause"]) == (0, "inconclusive", "full", None)
    assert (verdict["rehearsal"]["ok"], len(verdict["images"])) == (True, 1)
    assert "nvfuser" in verdict["rehearsal"]["worked"][-1]
    nodes = json.loads((LAUNCH / "launch.json").read_text())["nodes"]
    assert [node["ranks"] for node in nodes] == [list(range(RANKS)), list(range(RANKS, 2 * RANKS))]
    environments = [json.loads((LAUNCH / f"rank-{rank}/environment.json").read_text()) for rank in range(2 * RANKS)]
    assert [environment["device_index"] for environment in environments] == 2 * list(range(RANKS))
    assert json.loads((LAUNCH / "job.json").read_text())["backend"] == "nccl"
    assert launcher == "local" or "--gres" not in (LAUNCH / "job.sbatch").read_text()


def test_a_lost_node_fails_the_rehearsal_even_if_the_bug_is_a_crash(dockerd, gpu_base):
    site = docker_site(base_image=gpu_base, ulimits=NO_MEMLOCK)
    with training(endless(), site, options=["--rehearse"]) as host:
        dockerd("kill", dockerd.node(1))

    rehearsal = json.loads(Path("out/verdict.json").read_text())["rehearsal"]
    assert (host.returncode, rehearsal["ok"], rehearsal["worked"]) == (3, False, [])
    assert "only: node 1 (" in rehearsal["problems"][0]


@pytest.mark.long
def test_thunder_1176_reproduces_from_its_image_with_no_network_and_no_gpu(dockerd, gpu_base):
    cells = ["--cell=stablecode-8k", "--cell=stablecode-16k"]
    built = repro("image", "thunder-1176", "--site", write_site(base_image=gpu_base), *cells)
    assert built.returncode == 0, built.stderr

    verdict = json.loads(dockerd("run", "--rm", "--network=none", built.stdout.strip(), "--json"))

    assert (verdict["status"], verdict["scale"]) == ("reproduced", "virtual-gpu")
    assert verdict["memory"][1]["peak"]["allocated"] == pytest.approx(56.69e9, rel=0.005)


def test_a_rank_that_sleeps_while_the_other_node_spins_is_named_from_the_flight_recorder(slurm):
    Path("script.py").write_text("""
import os, time, torch, torch.distributed as dist
dist.init_process_group("nccl")
values = torch.ones(4, device="cuda")
dist.all_reduce(values)
time.sleep(3600 * dist.get_rank())
work = dist.all_reduce(values, async_op=True)
while not work.is_completed():
    pass
""")
    keys = {"model": None, "flags": None, "script": {"file": "script.py"}, "stack": NEWEST, "timeout": 90}
    case = endless(**keys, bug={"hangs": True})

    code, verdict = run(case, "--site", write_site(launcher="slurm"), "--rehearse")

    failure = verdict["failures"]["only"]
    assert (code, verdict["status"], failure["kind"], failure["node"]) == (0, "inconclusive", "hang", "node 1 (n2)")
    assert failure["flight_recorder"] == (
        "rank 0 began all_reduce of 4 Float at script.py:7, number 2 of the group of ranks 0 and 1, "
        "but rank 1 did not join and slept at script.py:6"
    )
    assert Path("out/records/only/values/rank-1/nccl_trace_rank_1").exists()
