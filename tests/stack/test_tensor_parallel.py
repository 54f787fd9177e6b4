"""Tensor parallelism and mixed precision on real ranks: healthy layouts hold, and planted faults are located."""

import math
from pathlib import Path

import pytest

from repro.results.reader import LaunchRecords
from tests.support import NEWEST, finding, not_held, results, run, write_case, write_workload_case

pytestmark = pytest.mark.stack

SPLIT_MLP = """
import os, torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

FAULT = os.environ.get("FAULT")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16, bias=False)

    def forward(self, inputs, targets):
        return ((self.down(self.up(self.norm(inputs)).tanh()) - targets) ** 2).mean()

def parallelize(model, mesh):
    rank = mesh.get_local_rank()
    plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
    if FAULT != "unsummed_norm":
        plan["norm"] = SequenceParallel(use_local_output=True)
    model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(2, 1)[rank])
    if FAULT == "no_all_reduce":
        as_if_summed = lambda _, __, output: DTensor.from_local(output.to_local(), mesh, [Replicate()])
        model.down.register_forward_hook(as_if_summed)
    columns = model.down.weight.detach().chunk(2, 1)
    parallelize_module(model, mesh, plan)
    if FAULT == "swapped_columns":
        model.down.weight.detach().to_local().copy_(columns[1 - rank])

if FAULT == "local_norm":
    nn.utils.clip_grad_norm_ = lambda weights, _: nn.utils.get_total_norm([w.grad.to_local() for w in weights])

build_model = Model
make_batch = lambda generator: (torch.randn(2, 6, 16, generator=generator), torch.randn(2, 6, 16, generator=generator))
"""
VALUES = ["loss", "gradients", "weights"]


def test_faults_of_tensor_parallelism_are_located():
    faults = ["no_all_reduce", "unsummed_norm", "swapped_columns", "local_norm"]
    variants = {"one": {"flags": {"tp_size": 1}}, "healthy": {}} | {name: {"env": {"FAULT": name}} for name in faults}
    # The limit is never reached, because torch 2.10 would leave the partial gradients of the norm unclipped.
    flags = {"max_iters": 2, "tp_size": 2, "grad_clip": 10}

    _, verdict = run(
        write_workload_case(SPLIT_MLP, stack=NEWEST, flags=flags, variants=variants, invariants=VALUES), "--jobs", "2"
    )

    assert set(results(verdict, "healthy").values()) == {"held"}
    assert "so do the norms" in finding(verdict, "healthy", "gradients")["summary"]
    assert (verdict["cause"]["kind"], verdict["cause"]["step"], verdict["cause"]["tensor"]) == ("forward", 1, "down")
    unsummed = finding(verdict, "unsummed_norm", "gradients")
    assert (unsummed["code"], unsummed["step"], unsummed["tensor"][:5]) == ("not_averaged", 1, "norm.")
    assert finding(verdict, "swapped_columns", "weights")["tensor"] == "down.weight"
    assert [finding(verdict, "local_norm", "gradients")[key] for key in ("code", "step")] == ["wrong_norm", 1]


PLACEMENTS = """
import math, torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for n, (shape, _) in enumerate(SHAPES):
            self.register_parameter(f"p{n}", torch.nn.Parameter(torch.arange(1.0, math.prod(shape) + 1).view(shape)))

    def forward(self, scale):
        whole = [weight.full_tensor() if hasattr(weight, "placements") else weight for weight in self.parameters()]
        return sum((weight**2).sum() / 2 for weight in whole) * scale.sum()

def parallelize(model, mesh):
    for n, (_, dim) in enumerate(SHAPES):
        if dim != "plain":
            placement = Replicate() if dim is None else Shard(dim)
            placed = distribute_tensor(getattr(model, f"p{n}").detach(), mesh, [placement])
            model.register_parameter(f"p{n}", torch.nn.Parameter(placed))

build_model = Model
make_batch = lambda generator: (torch.ones(1),)
"""


def test_uneven_and_strided_shards_come_back_whole():
    shapes = [((10, 3), 0), ((6, 2), 0), ((2, 4), 0), ((5, 7), 1), ((3, 2, 5), 2), ((5,), None), ((3, 3), "plain")]
    variants = {"alone": {}, "on-2d-mesh": {"flags": {"distributed_mode": "fsdp2"}}}
    keys = {"stack": NEWEST, "gpus_per_node": 4, "flags": {"max_iters": 1, "tp_size": 2}, "variants": variants}

    code, verdict = run(write_workload_case(f"SHAPES = {shapes}{PLACEMENTS}", invariants=["weight_shapes"], **keys))

    assert code == 0, not_held(verdict)
    for name in variants:
        trained = LaunchRecords(name, Path("out/records", name, "values")).main
        for n, (shape, _) in enumerate(shapes):
            wanted = list(range(1, math.prod(shape) + 1))
            assert [replica.tolist() for replica in trained.snapshot("start")[f"p{n}"].replicas] == [wanted]
            assert trained.snapshot("gradients")[f"p{n}"].replicas[0] == pytest.approx(wanted, rel=1e-6)


def test_litgpt_holds_in_mixed_precision_on_a_2d_mesh_and_under_autocast():
    flags = {"max_iters": 3, "distributed_mode": "fsdp2", "grad_clip": 1.0}
    variants = {
        "fsdp2": {},
        "mesh": {"flags": {"tp_size": 2, "sequence_parallel": True}},
        "fsdp1": {"flags": {"distributed_mode": "fsdp"}},
    }
    matrix = {
        "cast": {"flags": {"param_dtype": "bfloat16", "reduce_dtype": "float32"}, "variants": ["fsdp2", "mesh"]},
        "autocast": {"flags": {"autocast": "bfloat16"}, "variants": ["fsdp2", "fsdp1"], "gpus_per_node": 2},
    }

    code, verdict = run(write_case(stack=NEWEST, gpus_per_node=4, flags=flags, variants=variants, matrix=matrix))

    assert code == 0, not_held(verdict)
    mesh = finding(verdict, "mesh", "gradients")
    assert mesh["limit_from"] == "calibration" and 1e-4 < mesh["value"] < mesh["limit"], "it computes in bfloat16"
    assert LaunchRecords("mesh", Path("out/records/cast/mesh/values")).main.dtype == "float32"
