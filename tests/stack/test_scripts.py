"""A reporter's own script under the launcher."""

from pathlib import Path

import pytest

from tests.support import NEWEST, results, run, write_case

pytestmark = pytest.mark.stack

SCRIPT = """
import os, sys
assert "torch" not in sys.modules and __name__ == "__main__"
import repro

mode, rank = sys.argv[1], int(os.environ["RANK"])
if mode in ("sum", "nccl"):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo" if mode == "sum" else "nccl")
    total = torch.ones(1)
    dist.all_reduce(total)
    print(total.item(), sys.argv[2:], repro.WORD, open("data.txt").read())
    dist.destroy_process_group()
    sys.exit(0)
if mode == "bug" and rank == 1:
    raise KeyError("the reported key")
if mode == "other" and rank == 1:
    raise ValueError("something else")
if mode == "leave" and rank == 1:
    sys.exit("gave up on the reported key")
if mode == "import":
    import not_installed
if mode == "name":
    from json import of_another_release
if mode == "usage" and rank == 1:
    print("looking for the reported key", flush=True)
    sys.exit("usage: --data is required")
"""
SPAWNS = """
import os, socket, torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
    torch.multiprocessing.spawn(train, nprocs=2)
"""


def script_case(modes, **keys):
    for name, text in {"train.py": SCRIPT, "repro.py": "WORD = 'beside'", "data.txt": "read"}.items():
        Path("theirs").mkdir(exist_ok=True)
        Path("theirs", name).write_text(text)
    variants = {mode: {"script": {"file": "train.py", "args": [mode, "two words", "$HOME"]}} for mode in modes}
    keys |= {"model": None, "flags": None, "invariants": [], "files": ["repro.py", "data.txt"]}
    return write_case("theirs/case.yaml", variants=variants, **keys)


def test_it_runs_unchanged_with_its_arguments_and_its_files():
    code, verdict = run(script_case(["sum"], gpus_per_node=3))

    assert (code, verdict["findings"][0]["summary"]) == (0, "3 ranks ran train.py to its end")
    assert "3.0 ['two words', '$HOME'] beside read" in Path("out/records/sum/values/rank-2/output.log").read_text()


@pytest.mark.parametrize(
    ("mode", "status"),
    [
        ("bug", "reproduced"),
        ("leave", "reproduced"),
        ("other", "failed_differently"),
        ("usage", "failed_differently"),
        ("import", "inconclusive"),
        ("name", "inconclusive"),
    ],
)
def test_its_failure_is_judged_by_the_signature(mode, status):
    _, verdict = run(script_case([mode], bug={"error": "the reported key"}))

    assert verdict["status"] == status
    assert status == "inconclusive" or verdict["failures"][mode]["rank"] == 1


def test_one_that_spawns_its_own_ranks_finishes():
    Path("train.py").write_text(SPAWNS)
    keys = {"model": None, "flags": None, "gpus_per_node": None, "invariants": [], "timeout": 120}
    code, verdict = run(write_case(script="train.py", variants={"only": {}}, stack=NEWEST, **keys))
    assert (code, results(verdict, "only")) == (0, {"completes": "held"})


def test_one_that_needs_a_gpu_is_not_reproduced_by_the_lack_of_one():
    code, verdict = run(script_case(["nccl"], bug={"violates": ["completes"]}))
    assert (code, results(verdict, "nccl")) == (3, {"completes": "inconclusive"})
