"""The check `resume` on real ranks and real distributed checkpoints."""

from pathlib import Path

import pytest

from tests.support import NEWEST, finding, not_held, run, write_case, write_workload_case

pytestmark = pytest.mark.stack

LOSES_STATE = """
import os, torch
from torch import nn

FAULT = os.environ.get("FAULT")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)
        self.register_buffer("scale", torch.ones(()), persistent=FAULT != "buffer")
        self.register_buffer("calls", torch.zeros(()), persistent=False)  # It is lost, and nothing depends on it.
        self.noise = torch.Generator().manual_seed(0)
        if FAULT == "weight":
            self.register_load_state_dict_pre_hook(
                lambda _, state, *rest: state.update({"second.bias": self.second.bias.detach().clone() * 0})
            )

    def forward(self, inputs, targets):
        self.scale.mul_(1.1)
        self.calls.add_(FAULT != "generator")
        hidden = nn.functional.dropout(self.first(inputs).tanh(), 0.1) * self.scale.clone()
        if FAULT == "generator":
            hidden = hidden + torch.rand(32, generator=self.noise)
        return ((self.second(hidden) - targets) ** 2).mean()

load = torch.optim.AdamW.load_state_dict

def load_losing_state(optimizer, state_dict):
    load(optimizer, state_dict)
    if FAULT in ("exp_avg", "step"):
        next(iter(optimizer.state.values()))[FAULT].zero_()
    if FAULT == "refuses":
        raise ValueError("planted")

torch.optim.AdamW.load_state_dict = load_losing_state
build_model = Model
make_batch = lambda generator: (torch.randn(8, 16, generator=generator), torch.randn(8, 4, generator=generator))
"""
LOST = {
    "weight": ("lost_weight", "second.bias"),
    "buffer": ("lost_buffer", "scale"),
    "exp_avg": ("lost_optimizer_state", "first.weight"),
    "step": ("lost_step_count", "first.weight"),
    "generator": ("lost_random_state", "noise"),
    "refuses": ("load_failed", None),
}


def test_each_thing_that_a_checkpoint_can_lose_is_named():
    variants = {"healthy": {}} | {fault: {"env": {"FAULT": fault}} for fault in LOST}
    keys = {"stack": NEWEST, "gpus_per_node": 1, "flags": {"max_iters": 4}, "invariants": ["resume"]}

    _, verdict = run(write_workload_case(LOSES_STATE, variants=variants, **keys), "--jobs", "2")

    assert finding(verdict, "healthy", "resume")["summary"].endswith("bit for bit")
    outcomes = {fault: finding(verdict, fault, "resume") for fault in LOST}
    assert {fault: (outcome["code"], outcome["tensor"]) for fault, outcome in outcomes.items()} == LOST
    assert "the checkpoint of step 2 loses the weight second.bias" in verdict["cause"]["summary"]
    assert not list(Path("out").rglob("*.distcp")), "no checkpoint stays in the run folder"


def test_a_checkpoint_from_a_2d_mesh_resumes_on_fewer_ranks():
    flags = {"max_iters": 3, "distributed_mode": "fsdp2", "tp_size": 2}
    invariants = [{"check": "resume", "at_step": 2, "ranks": 2}]
    keys = {"stack": NEWEST, "gpus_per_node": 4, "dtype": "float32", "variants": {"mesh": {}}}

    code, verdict = run(write_case(flags=flags, invariants=invariants, **keys))

    assert code == 0, not_held(verdict)
    assert "saved on 4 ranks and loaded on 2" in finding(verdict, "mesh", "resume")["summary"]
    assert len(list(Path("out/records/mesh/resumed").glob("rank-*"))) == 2
