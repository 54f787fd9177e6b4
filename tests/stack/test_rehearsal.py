"""`--rehearse` on this machine. tests/cluster has it on several nodes."""

import json
from pathlib import Path

import pytest

from tests.support import NEWEST, WORKLOAD, repro, results, run, write_workload_case

pytestmark = pytest.mark.stack

SEES_GPUS = """
def make_batch(generator, draw=make_batch):
    import torch.distributed as dist
    assert (torch.cuda.current_device(), dist.get_backend()) == (int(os.environ["LOCAL_RANK"]), "nccl")
    groups = dist.distributed_c10d._world.pg_map
    seconds = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
    assert (len(groups) > 1, seconds) == (True, {2 * 1000 + 120}), "every group outlasts the host's patience"
    return draw(generator)
"""


def test_values_and_memory_run_as_at_full_and_thunders_own_group_is_timed_and_connected_as_ours():
    case = write_workload_case(
        WORKLOAD + SEES_GPUS,
        stack=NEWEST,
        timeout=1000,
        flags={"distributed_mode": "ddp", "compile": "thunder_jit", "max_iters": 2},
        variants={"only": {}},
        invariants=["finite", {"check": "peak_memory", "max": "1 kB"}],
    )

    code, verdict = run(case, "--rehearse")

    assert (code, verdict["status"], verdict["rehearsal"]["ok"]) == (0, "inconclusive", True), verdict["findings"]
    assert (results(verdict, "only"), verdict["cause"], verdict["memory"]) == ({"completes": "held"}, None, [])
    assert Path("out/records/only/memory/rank-1/main/breakdown.json").exists()
    events = Path("out/records/only/values/rank-1/events.jsonl").read_text().splitlines()
    phases = [json.loads(line)["phase"] for line in events]
    assert phases.index("connect", phases.index("shard")) < phases.index("forward")
    assert "--scale full --rehearse" in Path("out/report.md").read_text()
    assert repro("judge", "out").returncode == 0
