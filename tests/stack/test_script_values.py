"""Unmodified scripts, judged on the values that global hooks record."""

from pathlib import Path

import pytest

from tests.support import NEWEST, finding, results, run, write_case

pytestmark = pytest.mark.stack

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

def train(rank, ranks, words):
    torch.manual_seed(1 if "other-start" in words else 0)
    model = nn.Sequential(nn.Linear(8, 17), nn.ReLU(), nn.Dropout(0.3 * ("dropout" in words)), nn.Linear(17, 3))
    if "clip" in words:
        model = nn.Sequential(nn.Linear(8, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 3))
    if ranks > 1:
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
    if "ddp" in words:
        model = nn.parallel.DistributedDataParallel(model)
    if "fsdp1" in words:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if "fsdp2" in words:
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = torch.randn(4, 8, 11, generator=torch.Generator().manual_seed(words.count("other-data")))
    parts = 2 if "accumulate" in words else 1

    def closure():
        for part in data[step].chunk(ranks)[rank].chunk(parts):
            loss = (model(part[:, :8]) - part[:, 8:]).square().mean() / (1 if "unscaled" in words else parts)
            (loss / (ranks if "summed" in words else 1)).backward()
        for weight in model.parameters() if "summed" in words else ():
            dist.all_reduce(weight.grad)
        if "clip" in words:
            nn.utils.clip_grad_norm_(model.parameters(), 0.0101 if "looser" in words else 0.01)
        if "late-fault" in words and step == 2:
            model[0].bias.grad *= 1.01

    for step in range(4):
        if "closure" in words:
            optimizer.step(closure)
        else:
            closure()
            if "no-step" not in words:
                optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(torch.randn(5, 8))

if __name__ == "__main__" and "spawn" in sys.argv:
    torch.multiprocessing.spawn(train, (2, sys.argv), nprocs=2)
elif __name__ == "__main__":
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv)
"""
CHECKS = ["loss", "gradients", "weights", "weight_shapes", "finite", "replicas"]


def run_variants(*names, ranks=()):
    """Run the script once for each name, whose parts between plus signs are its arguments."""
    Path("train.py").write_text(SCRIPT)
    variants = {
        name: {"script": {"file": "train.py", "args": name.split("+")}, "gpus_per_node": 2 if name in ranks else 1}
        for name in names
    }
    case = write_case(stack=NEWEST, model=None, flags=None, variants=variants, invariants=CHECKS)
    return run(case, "--scale", "cpu", "--jobs", "2")[1]


def test_layouts_of_one_training_hold_and_faults_are_located():
    healthy = ["ddp+accumulate", "fsdp1", "fsdp2+closure", "summed", "spawn+ddp"]

    verdict = run_variants("whole", "late-fault", *healthy, "accumulate+unscaled", "no-step", ranks=healthy[:4])

    assert {name: set(results(verdict, name).values()) for name in healthy} == {name: {"held"} for name in healthy}
    gradients = finding(verdict, "fsdp1", "gradients")
    assert (gradients["limit_from"], gradients["coverage"]["steps"]) == ("calibration", [1, 4])
    assert [verdict["cause"][key] for key in ("kind", "step", "tensor")] == ["gradients", 3, "0.bias"]
    assert (
        "2.0 times that of whole: the number of micro-steps"
        in finding(verdict, "accumulate+unscaled", "gradients")["summary"]
    )
    assert results(verdict, "accumulate+unscaled")["loss"] == "violated"
    assert {results(verdict, "no-step")[check] for check in CHECKS} == {"inconclusive"}
    assert "no optimizer step" in finding(verdict, "no-step", "weights")["summary"]


@pytest.mark.parametrize(("variant", "kind"), [("other-start", "initial_weights"), ("other-data", "data")])
def test_another_start_or_other_data_is_told_from_a_defect(variant, kind):
    assert run_variants("whole", variant)["cause"]["kind"] == kind


def test_dropout_that_another_layout_draws_differently_convicts_nobody():
    verdict = run_variants("dropout", "dropout+ddp", "dropout+closure", ranks=["dropout+ddp"])

    assert (verdict["status"], results(verdict, "dropout+ddp")["gradients"]) == ("inconclusive", "inconclusive")
    assert "draws random numbers" in finding(verdict, "dropout+ddp", "gradients")["summary"]
    assert set(results(verdict, "dropout+closure").values()) == {"held"}


def test_the_cpus_error_in_the_norm_of_a_large_gradient_convicts_nobody():
    verdict = run_variants("clip", "clip+fsdp2", "clip+looser", ranks=["clip+fsdp2"])

    assert set(results(verdict, "clip+fsdp2").values()) == {"held"}
    assert finding(verdict, "clip+fsdp2", "gradients")["value"] > 2e-5, "the norms must really differ"
    assert "every gradient is 1.01 times" in finding(verdict, "clip+looser", "gradients")["summary"]
