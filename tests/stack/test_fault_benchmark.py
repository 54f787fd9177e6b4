"""A quick part of benchmarks/faults."""

from pathlib import Path

import pytest

from benchmarks.faults.healthy import healthy_case
from benchmarks.faults.measure import HealthyOutcome, planted, verdict_of

pytestmark = pytest.mark.stack
SEED = 7


def test_a_fault_of_each_stage_is_caught_at_its_step_and_tensor():
    names = ["missing_reduction", "layer_error", "nan_on_one_rank", "swapped_shards", "repeated_data"]

    outcomes = planted(Path.cwd(), names, "float32", SEED)

    assert {name: outcome.cause for name, outcome in outcomes.items() if not outcome.localised} == {}
    assert "not averaged" in outcomes["missing_reduction"].cause
    assert "chance" not in outcomes["missing_reduction"].cause
    assert "is 1.01 times" in outcomes["layer_error"].cause
    assert "not finite on rank 1" in outcomes["nan_on_one_rank"].cause
    assert "rank 1 repeats the batch of rank 0" in outcomes["repeated_data"].cause


@pytest.mark.parametrize(
    ("name", "dtype"), [("relu", "bfloat16"), ("attention", "float32"), ("regularised", "bfloat16")]
)
def test_healthy_variants_raise_no_alarm(name, dtype):
    case = healthy_case(name, dtype, SEED, compiled=0, wrapped=2)
    outcome = HealthyOutcome.of(verdict_of(Path("out").resolve(), case), case["flags"]["max_iters"])
    assert (outcome.comparisons, outcome.alarms, outcome.undecided) == (2, [], [])
