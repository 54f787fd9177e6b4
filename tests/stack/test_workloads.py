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


def test_a_reference_that_sums_its_gradients_is_itself_violated():
    stack = {"as_of": "2025-09-11", "packages": ["torch==2.8.0"]}
    variants = {"fsdp2": {"flags": {"distributed_mode": "fsdp2"}}, "ddp": {"flags": DDP}}

    _, verdict = run(write_workload_case(stack=stack, variants=variants, invariants=["gradients", "loss"]))

    assert "2.0 times that of a plain run in a higher precision" in finding(verdict, "fsdp2", "gradients")["summary"]
    assert results(verdict, "ddp") == {"completes": "held", "gradients": "inconclusive", "loss": "inconclusive"}


@pytest.mark.parametrize(
    ("body", "limit_from"),
    [
        ("return torch.nn.functional.dropout(hidden, 0.5)", "default"),
        ("return hidden.float() @ torch.eye(32, dtype=torch.float32)", "default"),
        ("with torch.autocast('cpu'): return (hidden @ torch.eye(32)).to(hidden.dtype)", "calibration"),
    ],
    ids=["dropout", "float32 only", "autocast"],
)
def test_what_a_higher_precision_cannot_repeat_raises_no_alarm(body, limit_from):
    source = f"{WORKLOAD}\ndef change(hidden):\n    {body}\n"

    code, verdict = run(write_workload_case(source, variants={"ddp": {"flags": DDP}, "alone": {}}))

    assert (code, not_held(verdict)) == (0, [])
    assert finding(verdict, "alone", "gradients")["limit_from"] == limit_from


def test_every_wrapper_and_compiler_exports_what_it_trained_with_sgd():
    flags = {
        "ddp": DDP,
        "fsdp1": {"distributed_mode": "fsdp"},
        "fsdp2": {"distributed_mode": "fsdp2"},
        "fx": {"distributed_mode": "ddp", "compile": "thunder"},
        "thunder": {"distributed_mode": "fsdp", "compile": "thunder_jit"},
    }
    variants = {name: {"flags": each} for name, each in flags.items()}
    keys = {"optimizer": {"name": "sgd", "momentum": 0.9}, "invariants": ["reload", "weights", "finite", "replicas"]}

    code, verdict = run(write_workload_case(stack=NEWEST, variants=variants, **keys))

    assert (code, not_held(verdict)) == (0, [])
    assert json.loads(Path("out/records/ddp/values/rank-0/main/gradient_rms.json").read_text()) == [], "not Adam"


def test_a_state_that_loads_but_is_not_the_trained_one_is_caught():
    hook = "Model.state_dict = lambda self: {k: v * 2 for k, v in torch.nn.Module.state_dict(self).items()}"

    _, verdict = run(write_workload_case(WORKLOAD + hook, variants={"only": {}}, invariants=["reload"]))

    assert "4 of 4 tensors are not the trained ones" in finding(verdict, "only", "reload")["summary"]


def test_a_workload_that_breaks_its_contract_is_never_the_bug():
    broken = """
if MODE == "vector": Model.forward = lambda self, inputs, targets: self.first(inputs)
if MODE == "batch": make_batch = lambda generator: 1 / 0
if MODE == "import": import not_installed
"""
    variants = {mode: {"env": {"MODE": mode}} for mode in ("vector", "batch", "import")}
    case = write_workload_case(WORKLOAD + broken, variants=variants, invariants=[], bug={"violates": ["completes"]})

    code, verdict = run(case, "--jobs", 2)

    assert (code, {each["kind"] for each in verdict["failures"].values()}) == (3, {"unsupported"})
    assert "must return a scalar loss" in verdict["failures"]["vector"]["message"]


def test_an_unexpected_pass_is_loud():
    bug = {"violates": ["finite"], "shows_at": ["cpu"]}
    case = write_workload_case(variants={"only": {}}, invariants=["finite"], bug=bug)

    table, alone = repro("all", case, "--out", "out"), repro("judge", "out/case", "--json")

    assert (table.returncode, alone.returncode) == (1, 1)
    assert all(
        "UNEXPECTED PASS" in each for each in (table.stdout, alone.stderr, Path("out/case/report.txt").read_text())
    )
