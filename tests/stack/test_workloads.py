"""A new bug as one YAML file and one Python file, on real ranks."""

import json
from pathlib import Path

import pytest

from tests.support import NEWEST, WORKLOAD, example, finding, not_held, repro, results, run, write_workload_case

pytestmark = pytest.mark.stack
DDP = {"distributed_mode": "ddp"}


def changed(body, modes, **keys):
    """A case with a variant for each mode, which `body` can read as MODE."""
    variants = {mode: {"env": {"MODE": mode}} for mode in modes}
    return write_workload_case(f"{WORKLOAD}\ndef change(hidden):\n    {body}\n", variants=variants, **keys)


def test_a_new_bug_is_two_files_and_runs_again_from_its_bundle():
    body = "return hidden * (1.01 if MODE == 'off' else 1)"
    case = changed(body, ["right", "off"], bug={"violates": ["gradients"]}, flags={"max_iters": 2})

    code, verdict = run(case)

    assert (code, verdict["status"], verdict["cause"]["step"]) == (0, "reproduced", 1)
    assert (verdict["cause"]["kind"], verdict["cause"]["tensor"]) == ("forward", "second")
    assert "off was trained again: its rerun gives the same losses and weights, bit for bit" in verdict["notes"]
    assert repro("bundle", "out").returncode == 0
    Path("bug.py").unlink()
    assert json.loads(repro("run", "out.tar.gz", "--json").stdout)["findings"] == verdict["findings"]


def test_the_example_of_the_manual_holds():
    Path("case.yaml").write_text(example("workloads.md", "yaml"))
    Path("bug.py").write_text(example("workloads.md", "python"))
    code, verdict = run("case.yaml", "--jobs", 2)
    assert (code, not_held(verdict), results(verdict, "fsdp2")["gradients"]) == (0, [], "held")


def test_a_variant_that_differs_by_chance_does_not_match_its_rerun():
    body = "return hidden * (1 + int.from_bytes(os.urandom(4), 'big') / 2**32 * (MODE == 'chance'))"

    _, verdict = run(changed(body, ["right", "chance"]))

    assert results(verdict, "chance")["repeatable"] == "violated"
    assert "does not match its own rerun" in verdict["cause"]["summary"]


@pytest.mark.further_stack
def test_a_reference_that_sums_its_gradients_is_itself_violated():
    stack = {"as_of": "2025-09-11", "packages": ["torch==2.8.0"]}
    variants = {"fsdp2": {"flags": {"distributed_mode": "fsdp2"}}, "ddp": {"flags": DDP}}

    _, verdict = run(write_workload_case(stack=stack, variants=variants, invariants=["gradients", "loss"]))

    assert "2.0 times that of a plain run in a higher precision" in finding(verdict, "fsdp2", "gradients")["summary"]
    assert results(verdict, "ddp") == {"completes": "held", "gradients": "inconclusive", "loss": "inconclusive"}


@pytest.mark.parametrize(
    ("body", "limit_from"),
    [
        ("return torch.nn.functional.dropout(hidden + torch.randn_like(hidden), 0.5)", "calibration"),
        ("return hidden.float() @ torch.eye(32, dtype=torch.float32)", "default"),
        ("with torch.autocast('cpu'): return (hidden @ torch.eye(32)).to(hidden.dtype)", "calibration"),
    ],
    ids=["dropout", "float32 only", "autocast"],
)
def test_what_a_higher_precision_cannot_simply_repeat_raises_no_alarm(body, limit_from):
    source = f"{WORKLOAD}\ndef change(hidden):\n    {body}\n"

    code, verdict = run(write_workload_case(source, variants={"ddp": {"flags": DDP}, "alone": {}}))

    assert (code, not_held(verdict)) == (0, [])
    assert finding(verdict, "alone", "gradients")["limit_from"] == limit_from


OTHER_FUNCTIONS = """
if MODE == "eps":  # That of a norm depends on the dtype.
    change = lambda hidden: torch.nn.functional.rms_norm(hidden / 1000, [32])
if MODE == "state":
    def build_model():
        model = Model()
        model.register_buffer("mean", torch.zeros(32))
        def centre(module, inputs, output):
            centred = output - model.mean
            model.mean = output.detach().mean(0)
            return centred
        model.first.register_forward_hook(centre)
        return model
"""


def test_a_healthy_reference_is_not_convicted_by_a_plain_run_that_computes_something_else():
    matrix = {mode: {"env": {"MODE": mode}} for mode in ("eps", "state")}
    case = write_workload_case(WORKLOAD + OTHER_FUNCTIONS, matrix=matrix, flags=DDP | {"max_iters": 3})

    code, verdict = run(case, "--jobs", 2)

    assert (code, not_held(verdict)) == (0, [])
    assert all(any(words in note for note in verdict["notes"]) for words in ("something else", "DDP copies buffers"))


AWKWARD = """
import numpy as np

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.position = torch.nn.Parameter(torch.ones(16))
        self.table = torch.nn.Embedding(9, 16, sparse=True)
        self.first, self.second = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)
        self.register_buffer("mask", torch.full((8, 32), -torch.inf).triu(16))

    def forward(self, inputs, targets):
        hidden = self.first(inputs + self.position + 2 * self.table(torch.arange(8)))
        hidden = (hidden + self.mask).clamp(-1e4).relu()
        if MODE == "off":
            hidden.register_hook(lambda gradient: gradient * 1.01)
        return ((self.second(hidden) - targets) ** 2).mean()

def make_batch(generator):
    return [torch.tensor(np.random.randn(8, size), dtype=torch.float32) for size in (16, 4)]
"""


def test_masks_sparse_gradients_and_batches_from_numpy_hide_no_fault_and_misplace_none():
    variants = {mode: {"env": {"MODE": mode}} for mode in ("right", "off")}
    flags = DDP | {"max_iters": 2, "weight_decay": 0}

    _, verdict = run(write_workload_case(WORKLOAD + AWKWARD, variants=variants, flags=flags, optimizer="sgd"))

    assert (verdict["cause"]["kind"], verdict["cause"]["tensor"]) == ("gradients", "first.bias")
    assert not any("equal batches" in note for note in verdict["notes"])


def test_ranks_that_draw_equal_batches_cannot_clear_a_claim():
    source = WORKLOAD + "make_batch = lambda generator: (torch.ones(8, 16), torch.ones(8, 4))"
    bug = {"violates": ["gradients"], "shows_at": ["cpu"]}

    code, verdict = run(write_workload_case(source, flags=DDP | {"max_iters": 2}, bug=bug), "--jobs", 2)

    assert (code, "drew equal batches" in verdict["reason"]) == (3, True)


def test_every_wrapper_and_compiler_exports_what_it_trained_with_sgd():
    flags = {
        "ddp": DDP,
        "fsdp1": {"distributed_mode": "fsdp"},
        "fsdp2": {"distributed_mode": "fsdp2"},
        "fx": {"distributed_mode": "ddp", "compile": "thunder"},
        "thunder": {"distributed_mode": "fsdp", "compile": "thunder_jit"},
    }
    variants = {name: {"flags": mode} for name, mode in flags.items()}
    keys = {"optimizer": {"name": "sgd", "momentum": 0.9}, "invariants": ["reload", "weights", "finite", "replicas"]}

    code, verdict = run(write_workload_case(stack=NEWEST, variants=variants, **keys))

    assert (code, not_held(verdict)) == (0, [])
    assert json.loads(Path("out/records/ddp/values/rank-0/main/gradient_rms.json").read_text()) == [], "not Adam"


def test_a_state_that_loads_but_is_not_the_trained_one_is_caught():
    hook = """
Model.state_dict = lambda self: {k: v * 2 for k, v in torch.nn.Module.state_dict(self).items()}
def build_model():
    model = Model()
    model.register_buffer("scale", torch.ones(1))
    return model
"""

    _, verdict = run(write_workload_case(WORKLOAD + hook, variants={"only": {}}, invariants=["reload"]))

    assert "5 of 5 tensors are not the trained ones" in finding(verdict, "only", "reload")["summary"]


def test_a_workload_that_breaks_its_contract_is_never_the_bug():
    broken = """
if MODE == "vector": Model.forward = lambda self, inputs, targets: self.first(inputs)
if MODE == "batch": make_batch = lambda generator: 1 / 0
if MODE == "import": import not_installed
"""
    variants = {mode: {"env": {"MODE": mode}} for mode in ("vector", "batch", "import")}
    case = write_workload_case(WORKLOAD + broken, variants=variants, invariants=[], bug={"violates": ["completes"]})

    code, verdict = run(case, "--jobs", 2)

    assert (code, {failure["kind"] for failure in verdict["failures"].values()}) == (3, {"unsupported"})
    assert "must return a scalar loss" in verdict["failures"]["vector"]["message"]


def test_an_unexpected_pass_is_loud():
    bug = {"violates": ["finite"], "shows_at": ["cpu"]}
    case = write_workload_case(variants={"only": {}}, invariants=["finite"], bug=bug)

    table, alone = repro("all", case, "--out", "out"), repro("judge", "out/case", "--json")

    assert (table.returncode, alone.returncode) == (1, 1)
    assert all(
        "UNEXPECTED PASS" in text for text in (table.stdout, alone.stderr, Path("out/case/report.txt").read_text())
    )
