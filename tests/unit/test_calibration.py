"""Limits from the reference's own error, and what becomes of a reference that is wrong."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from repro.analysis.calibration import BOUNDS, MULTIPLE
from tests.support import finding, not_held, results
from tests.synthetic import GPUS, Training, judged, prepare, verdict_of, write_pass

SHAPES = {"wte.weight": (20, 10), "lm_head.weight": (20, 10), "norm.weight": (200,)}
FLOOR, CAP = BOUNDS["bfloat16"]["gradients"].floor, BOUNDS["bfloat16"]["gradients"].cap


def tensors(seed, scale):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(0, scale, shape) for name, shape in SHAPES.items()}


def off(error, seed=0, only=None, values=None):
    """Return the exact gradients, each with an error of that share of its L2 norm."""
    values, noise = values or tensors(3, 1), tensors(100 + seed, 1)
    size = {name: error * np.linalg.norm(values[name]) / np.linalg.norm(noise[name]) for name in values}
    return {name: tensor + noise[name] * size[name] * (only in (None, name)) for name, tensor in values.items()}


def run(**changes):
    return replace(Training(start=tensors(1, 0.02), update=tensors(2, 0.005), gradients=tensors(3, 1)), **changes)


def reference(**changes):
    return run(precise=run(), **changes)


@pytest.mark.parametrize(("reference_error", "result"), [(0.001, "violated"), (0.03, "held")])
def test_one_difference_is_a_fault_or_rounding_by_the_references_own_error(reference_error, result):
    first = reference(gradients=off(reference_error))

    gradients = finding(judged(run(gradients=off(0.05, 1, values=first.gradients)), first), "second", "gradients")

    assert (gradients["result"], gradients["limit_from"]) == (result, "calibration")
    assert (gradients["value"], gradients["limit"]) == pytest.approx(
        (0.05, MULTIPLE * max(reference_error, FLOOR)), rel=0.02
    )
    assert f"calibrated limit {gradients['limit']:.2g}" in gradients["summary"]


def test_the_limit_is_each_tensors_own():
    first = reference(gradients=off(0.03, only="wte.weight"))
    variants = [run(gradients=off(0.05, 1, name, first.gradients)) for name in ("wte.weight", "norm.weight")]
    assert [results(fresh(variant, first), "second")["gradients"] for variant in variants] == ["held", "violated"]


def fresh(*sides, **keys):
    shutil.rmtree("records", ignore_errors=True)
    return judged(*sides, **keys)


def test_the_limit_is_each_steps_own():
    first = reference(later_gradients={3: off(0.03)})
    early, late = (fresh(run(later_gradients={3: off(0.03), step: off(0.05, 1)}), first) for step in (2, 3))

    assert not_held(late) == []
    assert [(row["check"], row["step"]) for row in not_held(early)] == [("gradients", 2)]


def test_the_cause_has_the_first_step_and_the_first_tensor_of_the_backward():
    cause = judged(run(later_gradients={2: off(0.1), 3: off(0.5)}), reference())["cause"]
    assert (cause["kind"], cause["step"], cause["tensor"]) == ("gradients", 2, "lm_head.weight")


def test_a_small_factor_in_every_update_is_named_before_the_gradients_that_follow_from_it():
    small = tensors(2, 0.001)
    first = run(update=small, precise=run(update=small))
    second = run(update={name: update * 1.01 for name, update in small.items()}, later_gradients={2: off(0.1)})

    cause = judged(second, first, dtype="float32")["cause"]

    assert (cause["kind"], cause["step"]) == ("update", 1)
    assert "moves 1.01 times as far" in cause["summary"]


def test_a_shared_start_that_differs_is_not_put_down_to_the_meta_device():
    variants = {"first": {}, "second": {"flags": {"compile": "thunder"}}}
    cause = judged(run(start=tensors(9, 0.02)), reference(), variants=variants)["cause"]
    assert (cause["kind"], "meta device" in cause["summary"]) == ("initial_weights", False)


def test_a_small_gradient_must_be_there_however_large_the_others_are():
    def with_bias(gradient):
        base = run()
        gradients = base.gradients | ({"bias": np.full(8, gradient)} if gradient else {})
        bias = {"bias": np.ones(8)}
        return run(start=base.start | bias, update=base.update | bias, gradients=gradients)

    verdict = judged(with_bias(0), replace(with_bias(1e-3), precise=with_bias(1e-3)), invariants=["gradients"])

    assert "bias gets no gradient" in finding(verdict, "second", "gradients")["summary"]


@pytest.mark.parametrize("name", ["buffers.npz", "gradient_rms.json", "history.npz"])
def test_damage_to_what_no_invariant_reads_does_not_clear_a_claim(name):
    plan = prepare(invariants=["loss"], bug={"violates": ["loss"], "shows_at": ["cpu"]})
    write_pass(Path("records/first/values"), reference(), "main", 2)
    write_pass(Path("records/second/values"), run(), "main", 2)
    assert verdict_of(plan)["status"] == "not_reproduced"
    path = Path("records/second/values/rank-0/main", name)
    content = bytearray(path.read_bytes())
    content[content.rfind(b"PK\x01\x02") + 10] = 99  # In an archive, a method of compression that zipfile lacks.
    path.write_bytes(content if name.endswith("npz") else b"[")

    assert verdict_of(plan)["status"] == "inconclusive"


def scaled(factor, only=None):
    return {name: gradient * (factor if only in (None, name) else 1) for name, gradient in tensors(3, 1).items()}


@pytest.mark.parametrize(
    ("gradients", "words"),
    [
        (scaled(2), "every gradient is 2.0 times that of first: the rank count"),
        (scaled(0.5), "every gradient is 0.5 times that of first: 1 over the rank count"),
        (scaled(1.05, "norm.weight"), "the gradient of norm.weight is 1.05 times that of first"),
        (scaled(0, "wte.weight"), "wte.weight gets no gradient"),
        (scaled(math.nan, "wte.weight"), "the gradient of wte.weight is not finite"),
    ],
)
def test_a_pattern_is_put_into_words(gradients, words):
    assert words in judged(run(gradients=gradients), reference())["cause"]["summary"]


@pytest.mark.parametrize(
    ("flaw", "check"),
    [
        ({"gradients": scaled(2)}, "gradients"),
        ({"gradients": off(1.5 * CAP, only="norm.weight")}, "gradients"),
        ({"later_gradients": {3: scaled(2)}}, "gradients"),
        ({"losses": [5.5, 6.4, 5.3]}, "loss"),
        ({"losses": [5.5, 5.4, math.nan]}, "loss"),
        ({"update": tensors(9, 0.005)}, "weights"),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_a_reference_past_the_cap_is_violated_and_decides_nothing(flaw, check, shared):
    verdict = judged(run(**flaw) if shared else run(), reference(**flaw), invariants=["loss", "weights"])

    assert results(verdict, "first") == {"completes": "held", check: "violated"}
    assert results(verdict, "second") == {"completes": "held", "loss": "inconclusive", "weights": "inconclusive"}
    assert verdict["status"] == "failed_differently"
    assert verdict["cause"]["summary"].startswith("first is itself wrong")


def test_a_wrong_reference_does_not_reproduce_a_claim_about_the_variant():
    assert judged(run(), reference(gradients=scaled(2)), bug={"violates": ["gradients"]})["status"] == "inconclusive"


def test_a_reference_just_under_the_cap_cannot_hide_a_doubled_gradient():
    first = reference(gradients=off(0.99 * CAP))
    doubled = {name: 2 * gradient for name, gradient in first.gradients.items()}
    assert results(judged(run(gradients=doubled), first), "second")["gradients"] == "violated"


def test_a_stated_limit_needs_no_calibration():
    verdict = judged(run(), reference(gradients=scaled(2)), invariants=[{"check": "gradients", "rtol": 0.1}])
    assert [(row["variant"], row["limit_from"]) for row in not_held(verdict)] == [("second", "case")]


@pytest.mark.parametrize(
    ("second", "result", "last_step"), [(off(0.3), "held", 3), (off(0.5, 1), "held", 2), (off(2, 1), "violated", None)]
)
def test_a_reference_that_drifts_past_the_cap_is_not_violated_and_widens_the_limit(second, result, last_step):
    drifting = {2: off(0.1), 3: off(0.3)}
    first = reference(gradients=off(0.02), later_gradients=drifting)

    verdict = judged(run(gradients=off(0.02), later_gradients=drifting | {3: second}), first)

    gradients = finding(verdict, "second", "gradients")
    assert (results(verdict, "first"), gradients["result"]) == ({"completes": "held"}, result)
    assert (gradients["coverage"] and gradients["coverage"]["steps"][1]) == last_step


@pytest.mark.parametrize("keys", [{"machine": GPUS}, {"model": "Mixtral-8x7B-v0.1"}])
def test_where_the_cap_was_never_measured_it_gives_no_violation(keys):
    verdict = judged(run(gradients=off(0.3)), reference(gradients=off(0.3)), **keys)
    assert verdict["status"] == "not_reproduced"


@pytest.mark.parametrize(
    ("traits", "result"),
    [({}, "violated"), ({"kinks": {"bfloat16": [0.001] * 3}}, "held"), ({"routes": True}, "inconclusive")],
)
def test_relu_boundaries_widen_the_limit_and_discrete_choices_leave_it_undecided(traits, result):
    assert results(judged(run(gradients=off(0.05)), reference(traits=traits)), "second")["gradients"] == result


def test_a_model_too_large_to_calibrate_gets_the_default_limits_and_says_so():
    verdict = judged(run(gradients=off(0.1)), run())
    assert finding(verdict, "second", "gradients")["limit_from"] == "default"
    assert "the limits are the defaults, since the model is too large" in verdict["notes"]


@pytest.mark.parametrize(("error", "result"), [(0.1, "inconclusive"), (1.0, "violated")])
def test_on_a_gpu_a_default_limit_gives_a_violation_only_past_any_calibrated_one(error, result):
    assert results(judged(run(gradients=off(error)), run(), machine=GPUS), "second")["gradients"] == result


@pytest.mark.parametrize(("error", "result"), [(0.05, "held"), (0.3, "inconclusive"), (1.2, "violated")])
def test_the_default_limit_of_weights_gives_a_violation_only_well_past_it(error, result):
    second = run(update=off(error, values=tensors(2, 0.05)))
    assert results(judged(second, run(update=tensors(2, 0.05))), "second")["weights"] == result


def test_a_calibration_on_other_batches_is_not_used():
    verdict = judged(run(), run(precise=run(data="other", gradients=scaled(3))))
    assert (verdict["status"], finding(verdict, "second", "loss")["limit_from"]) == ("not_reproduced", "default")


@pytest.mark.parametrize("name", ["main/history.npz", "main-precise/history.npz", "main-precise/calibration.json"])
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_damaged_calibration_never_gives_a_pass_or_a_violation(name, damage):
    plan = prepare()
    write_pass(Path("records/first/values"), reference(), "main", 2)
    write_pass(Path("records/second/values"), run(gradients=scaled(2)), "main", 2)
    path = Path("records/first/values/rank-0", name)
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:20])

    assert verdict_of(plan)["status"] == "inconclusive"


@pytest.mark.parametrize(("rounding_steps", "result"), [(1, "held"), (3, "inconclusive"), (8, "violated")])
def test_a_weight_that_each_of_three_steps_rounded_the_other_way_is_no_violation(rounding_steps, result):
    start = tensors(1, 0.02)
    start["norm.weight"][0] = 0.2  # In bfloat16 its neighbours are 2**-10 away, which is as much as it is trained.
    update = {name: np.full(weight.shape, 0.001) for name, weight in start.items()}
    moved = update | {"norm.weight": update["norm.weight"] + np.eye(200)[0] * rounding_steps * 2**-10}
    first = run(start=start, update=update, precise=run(start=start, update=update))

    assert finding(judged(run(start=start, update=moved), first), "second", "weights")["result"] == result


@pytest.mark.parametrize("factor", [1, 0.6])
def test_the_coverage_of_a_pass_stops_short_of_an_error_in_elements_that_count_for_less(factor):
    def with_noisy_half_scaled(by, **changes):
        gradients = {name: np.ones(shape) for name, shape in SHAPES.items()}
        gradients["norm.weight"][100:] = 1e-6
        update = tensors(2, 0.005)
        update["norm.weight"][100:] *= by
        return run(gradients=gradients, update=update, **changes)

    first, second = with_noisy_half_scaled(1, precise=with_noisy_half_scaled(0.85)), with_noisy_half_scaled(factor)

    weights = finding(judged(second, first), "second", "weights")

    actual, expected = second.update["norm.weight"], first.update["norm.weight"]
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert weights["result"] == "held"
    assert error < weights["coverage"]["smallest_error"] < error + 0.15
