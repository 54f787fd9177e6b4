"""Seeded shapes through the real wrappers: each layout must give back the tensors that went in."""

import math
import random
from pathlib import Path

import pytest

from repro.results.reader import LaunchRecords
from tests.support import NEWEST, run, write_workload_case

pytestmark = pytest.mark.stack

SOURCE = """
import math, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for n, shape in enumerate(SHAPES):
            values = torch.arange(1.0, math.prod(shape) + 1).view(shape) + 1000 * n
            self.register_parameter(f"p{n}", torch.nn.Parameter(values))

    def forward(self, scale):
        total = scale.sum() * 0
        for n in range(len(SHAPES)):
            total = total + (getattr(self, f"p{n}") ** 2).sum() / 2
        return total

build_model = Model
make_batch = lambda generator: (torch.ones(1),)
"""
LAYOUTS = {
    "flat": {"distributed_mode": "fsdp"},
    "dtensor": {"distributed_mode": "fsdp2"},
    "rows": {"distributed_mode": "fsdp", "compile": "thunder_jit"},
    "hybrid": {"distributed_mode": "fsdp2", "shard_mode": "hybrid_zero2"},
}


@pytest.mark.parametrize(("seed", "ranks", "group"), [(1, 3, 3), (2, 4, 2)])
def test_weights_and_gradients_come_back_whole(seed, ranks, group):
    draw = random.Random(seed)
    shapes = [(1,), (1, 5), *(tuple(draw.randint(1, 9) for _ in range(draw.randint(1, 3))) for _ in range(10))]
    variants = {
        name: {"flags": flags | {"sharding_size": group} if name == "hybrid" else flags}
        for name, flags in LAYOUTS.items()
    }
    keys = {"stack": NEWEST, "gpus_per_node": ranks, "flags": {"max_iters": 1}, "invariants": ["weight_shapes"]}

    code, _ = run(write_workload_case(f"SHAPES = {shapes}{SOURCE}", variants=variants, **keys))

    assert code == 0
    for name in LAYOUTS:
        trained = LaunchRecords(name, Path("out/records", name, "values")).passes["main"]
        assert any(shard.count == 0 for shard in trained.snapshot("start")["p0"].pieces.values()), (
            "a rank holds nothing"
        )
        for n, shape in enumerate(shapes):
            wanted = [1000 * n + index + 1 for index in range(math.prod(shape))]
            assert [replica.tolist() for replica in trained.snapshot("start")[f"p{n}"].replicas] == [wanted]
            assert trained.snapshot("gradients")[f"p{n}"].replicas[0] == pytest.approx(wanted, rel=1e-6)
