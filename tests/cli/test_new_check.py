"""A new check takes one new file and one row, whether or not it compares a variant with the reference."""

import json
import subprocess
import sys

import pytest

from tests.support import example, extended_copy, finding, repro, write_case
from tests.synthetic import Training, make_run

FALLING, RISING = [5.5, 5.4, 5.3], [5.5, 5.4, 5.6]

FINAL_LOSS = """
from repro.results.finding import CheckResult

def final_loss(context):
    actual, expected = (side.losses[-1] for side in context.comparison.sides)
    error, limit = abs(actual - expected), context.invariant.atol
    return CheckResult("violated" if error > limit else "held", f"it ends {error:.2f} apart", error, limit, "case")
"""
FINAL_LOSS_ROW = """CheckSpec(
    name="final_loss", function="repro.checks.final_loss:final_loss", needs=("values",), options=("atol",),
    compares=True, depends_on_start=True,
)"""
PRINT_CHARTED_CHECKS = """
import json, pathlib
from repro.run.folder import read_run
from repro.verdict.chart_data import details_of
from repro.verdict.judge import examine

_, cells = examine(read_run(pathlib.Path("run")).question, pathlib.Path("run/records"))
print(json.dumps(details_of(cells).curves[0].ratios_by_check))
"""


@pytest.fixture
def with_loss_falls():
    """Return the environment of a copy of the package with the check that docs/checks.md gives as its example."""
    source, row = example("checks.md", "python").split("# In `_ROWS` of repro/registry/checks.py:\n")
    return extended_copy({"checks/loss_falls.py": source}, "checks", row)


def make_run_that_asks(losses, invariants, bug=None, variants=2):
    """Write ./run with the second variant's losses, and make it ask for checks that only the copy knows."""
    path = make_run(second=Training(losses=losses)) / "run.json"
    run = json.loads(path.read_text())
    run["question"] |= {"invariants": invariants, "bug": bug, "units": run["question"]["units"][-variants:]}
    run["question"]["expected"] = "reproduced" if bug else "not_reproduced"
    path.write_text(json.dumps(run))


def judge(environment):
    result = repro("judge", "run", "--json", **environment)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def test_a_case_can_list_the_new_check_and_claim_its_code(with_loss_falls):
    write_case(invariants=["loss_falls"], bug={"violates": [{"check": "loss_falls", "code": "loss_rose"}]})
    assert repro("validate", "case.yaml").returncode == 2

    plan = json.loads(repro("show", "case.yaml", "--json", "--scale", "cpu", **with_loss_falls).stdout)

    assert [list(variant["jobs"]) for variant in plan["variants"].values()] == [["values"], ["values"]]


@pytest.mark.parametrize("variants", [1, 2])
def test_a_check_of_one_variant_is_violated_with_a_code_and_a_cause(with_loss_falls, variants):
    bug = {"violates": [{"check": "loss_falls", "code": "loss_rose"}]}
    make_run_that_asks(RISING, [{"check": "loss_falls"}], bug, variants)

    verdict = judge(with_loss_falls)

    assert (verdict["status"], finding(verdict, "second", "loss_falls")["code"]) == ("reproduced", "loss_rose")
    assert (verdict["cause"]["kind"], verdict["cause"]["summary"]) == (
        "update",
        "In second, the loss went from 5.5 to 5.6.",
    )


def test_a_row_with_only_its_needs_is_enough_even_for_a_lone_variant():
    source, _ = example("checks.md", "python").split("# In `_ROWS`")
    row = 'CheckSpec(name="loss_falls", function="repro.checks.loss_falls:loss_falls", needs=("values",))'
    environment = extended_copy({"checks/loss_falls.py": source}, "checks", row)
    make_run_that_asks(RISING, [{"check": "loss_falls"}], variants=1)

    verdict = judge(environment)

    assert (finding(verdict, "second", "loss_falls")["code"], verdict["cause"]["kind"]) == ("violation", "error")


@pytest.mark.parametrize("variants", [1, 2])
def test_a_check_of_one_variant_holds(with_loss_falls, variants):
    make_run_that_asks(FALLING, [{"check": "loss_falls"}], variants=variants)

    verdict = judge(with_loss_falls)

    assert (verdict["status"], finding(verdict, "second", "loss_falls")["result"]) == ("not_reproduced", "held")


@pytest.mark.parametrize(("losses", "result", "share"), [(FALLING, "held", 0), (RISING, "violated", 3)])
def test_a_fourth_comparison_of_values_is_judged_and_charted(losses, result, share):
    environment = extended_copy({"checks/final_loss.py": FINAL_LOSS}, "checks", FINAL_LOSS_ROW)
    invariants = [{"check": "weights"}, {"check": "loss", "atol": 1}, {"check": "gradients"}]
    make_run_that_asks(losses, [*invariants, {"check": "final_loss", "atol": 0.1}])

    verdict = judge(environment)
    command = [sys.executable, "-c", PRINT_CHARTED_CHECKS]
    charted = json.loads(subprocess.check_output(command, env=environment))

    assert finding(verdict, "second", "final_loss")["result"] == result
    assert (verdict["cause"] or {}).get("summary") == ("In second, it ends 0.30 apart." if share else None)
    assert list(charted) == ["weights", "loss", "gradients", "final_loss"]
    assert charted["final_loss"] == {"3": pytest.approx(share)}
