"""What a pass covers, and what becomes of a difference that rounding is too coarse to tell from noise."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.run.jobs import Launch
from tests import synthetic
from tests.support import finding, results
from tests.synthetic import judged, prepare, verdict_of, write_pass
from tests.unit.test_calibration import off, reference, run, scaled, tensors

CHECKS = ["loss", "gradients", "weights", "finite"]
RELU = {"kinks": {"bfloat16": [0.01] * 3}}
"""With this share of close choices, the limit of a gradient is 0.4."""


def claiming(check, **claim):
    return {"invariants": [check], "bug": {"violates": [{"check": check, **claim}], "shows_at": ["cpu"]}}


def test_every_pass_states_its_coverage_as_data_and_in_words():
    verdict = judged(run(), reference(), invariants=CHECKS)

    counts = {"loss": 1, "gradients": 3, "weights": 3, "finite": 7}
    for check in CHECKS:
        row, tensors = finding(verdict, "second", check), counts[check]
        smallest = row["coverage"].pop("smallest_error")
        assert row["coverage"] == {"steps": [1, 3], "tensors": tensors, "of_tensors": tensors, "sampled": False}
        assert f"This covers steps 1 to 3 and {tensors} of {tensors} tensor" in row["summary"]
        assert (smallest == 0) if check == "finite" else f"relative error of {smallest:.2g}" in row["summary"]


@pytest.mark.parametrize("traits", [{}, RELU])
def test_an_error_of_the_stated_size_does_not_pass_and_half_of_it_does(traits):
    def gradients(factor):
        shutil.rmtree("records", ignore_errors=True)
        verdict = judged(run(gradients=scaled(factor, "norm.weight")), reference(traits=traits))
        return finding(verdict, "second", "gradients")

    smallest = gradients(1)["coverage"]["smallest_error"]
    assert (gradients(1 + smallest / 2)["result"], gradients(1 + smallest)["result"] == "held") == ("held", False)


@pytest.mark.parametrize("first", [reference(), run()], ids=["calibrated", "default"])
@pytest.mark.parametrize("invariant", [{}, {"rtol": 0.01}])
def test_a_fault_at_the_last_step_is_found_whatever_the_limit(first, invariant):
    verdict = judged(run(later_gradients={3: scaled(2)}), first, invariants=[{"check": "gradients", **invariant}])
    assert [finding(verdict, "second", "gradients")[key] for key in ("result", "step")] == ["violated", 3]


def test_a_late_error_that_a_default_limit_cannot_decide_is_no_pass():
    assert judged(run(later_gradients={3: off(0.3)}), run(), invariants=["gradients"])["status"] == "inconclusive"


@pytest.mark.parametrize(("keys", "status"), [(claiming("gradients"), "inconclusive"), ({}, "not_reproduced")])
def test_a_pass_of_the_first_steps_clears_no_claim_and_names_the_setting(keys, status):
    verdict = judged(run(later_gradients={3: off(0.25)}), reference(traits=RELU), **keys)

    assert (verdict["status"], finding(verdict, "second", "gradients")["coverage"]["steps"]) == (status, [1, 2])
    assert ("set max_iters to 2" if keys else "gradients only for the steps") in verdict["reason"]


@pytest.mark.parametrize("check", ["gradients", "finite"])
def test_a_history_that_ends_early_clears_no_claim(check, monkeypatch):
    write_history = synthetic.write_history
    monkeypatch.setattr(synthetic, "write_history", lambda folder, steps: write_history(folder, list(steps)[:3]))
    verdict = judged(run(), reference(), **claiming(check))
    assert (verdict["status"], "set max_iters to 2" in verdict["reason"]) == ("inconclusive", True)


def test_records_without_the_optimizers_state_clear_no_claim_on_finite():
    assert judged(run(summary={}), reference(), **claiming("finite"))["status"] == "inconclusive"


def with_cancelled_bias(seed, size=1e-4):
    """Return a training with a bias whose gradient, and so whose whole update, is rounding error."""
    base, noise = run(), np.random.default_rng(seed).normal(size=64)
    values = {"start": np.zeros(64), "gradients": size * noise, "update": 0.005 * np.sign(noise) * bool(size)}
    return run(**{key: getattr(base, key) | {"bias": value} for key, value in values.items()})


@pytest.mark.parametrize("precise", [with_cancelled_bias(0, size=0), None], ids=["calibrated", "default"])
def test_a_tensor_whose_true_gradient_is_zero_convicts_nobody_and_is_not_covered(precise):
    first = replace(with_cancelled_bias(1), precise=precise)

    verdict = judged(with_cancelled_bias(2), first, **claiming("weights") | {"invariants": CHECKS})
    shutil.rmtree("records")
    about_the_bias = judged(with_cancelled_bias(2), first, **claiming("weights", tensor="bias"))

    assert verdict["status"] == ("not_reproduced" if precise else "inconclusive"), "only measured noise is left aside"
    assert about_the_bias["status"] == "inconclusive"
    assert [finding(verdict, "second", check)["coverage"]["tensors"] for check in ("gradients", "weights")] == [3, 3]


def test_a_tensor_whose_true_gradient_is_zero_cannot_hide_a_gross_error():
    second = with_cancelled_bias(2)
    second.update["bias"][3] = 1000
    first = replace(with_cancelled_bias(1), precise=with_cancelled_bias(0, size=0))
    assert finding(judged(second, first), "second", "weights")["tensor"] == "bias"


def test_a_wrong_element_that_only_the_history_holds_is_found():
    plan, update = prepare(), tensors(2, 0.005)
    update["wte.weight"][0, 1] += 1000
    write_pass(Path("records/first/values"), reference(), "main", 2)
    write_pass(Path("records/second/values"), run(update=update), "main", 2)
    history = Path("records/second/values/rank-0/main", records.HISTORY)
    kept = history.read_bytes()
    shutil.rmtree("records/second/values/rank-0"), shutil.rmtree("records/second/values/rank-1")
    write_pass(Path("records/second/values"), run(), "main", 2)
    history.write_bytes(kept)

    weights = finding(verdict_of(plan), "second", "weights")
    assert (weights["result"], weights["tensor"]) == ("violated", "wte.weight")


def test_a_gradient_that_has_shrunk_is_still_judged_by_its_own_size():
    small = {3: scaled(0.01)}
    first = run(later_gradients=small, precise=run(later_gradients=small))
    assert judged(run(later_gradients={3: scaled(0.02)}), first, **claiming("gradients"))["status"] == "inconclusive"


def test_a_gradient_behind_a_weight_that_began_near_zero_inherits_that_weights_error():
    def gated(error):
        start, update = tensors(1, 0.02) | {"norm.weight": np.zeros(200)}, tensors(2, 0.005)
        update["norm.weight"] = 0.005 * np.sign(update["norm.weight"])
        update["norm.weight"][0] *= -1 if error else 1
        gradients = scaled(1e-4, "wte.weight")
        later = dict.fromkeys((2, 3), off(error, only="wte.weight"))
        return run(start=start, update=update, gradients=gradients, later_gradients=later)

    verdict = judged(gated(0.08), replace(gated(0), precise=gated(0)), invariants=["gradients"])
    assert verdict["status"] == "not_reproduced"


def test_an_expert_that_gains_its_only_token_convicts_nobody():
    unused = {name: gradient for name, gradient in scaled(1).items() if name != "norm.weight"}
    traits = {"routes": True, "kinks": {key: [0.001] * 3 for key in records.REACHES}}
    first = run(gradients=unused, precise=run(gradients=unused), traits=traits)
    assert results(judged(run(), first, invariants=["gradients"]), "second")["gradients"] == "inconclusive"


def test_variants_that_drew_other_random_numbers_are_not_compared():
    drew = [{"draws_random": True, "draw_checksum": checksum} for checksum in (1, 2)]
    first = run(summary=drew[0], precise=run(summary=drew[0]))
    assert results(judged(run(gradients=off(1), summary=drew[1]), first), "second")["gradients"] == "inconclusive"


@pytest.mark.parametrize(
    ("in_float32", "keys", "status"),
    [
        (scaled(1.25, "norm.weight"), claiming("gradients"), "reproduced"),
        (scaled(1), claiming("gradients"), "inconclusive"),
        (scaled(1), {"invariants": ["gradients"]}, "not_reproduced"),
    ],
)
def test_float32_decides_what_bfloat16_could_not_but_never_clears_a_claim(in_float32, keys, status):
    plan = prepare(**keys)
    write_pass(Path("records/first/values"), reference(traits=RELU), "main", 2)
    write_pass(Path("records/second/values"), run(gradients=scaled(1.25, "norm.weight")), "main", 2)
    assert verdict_of(plan)["status"] == "inconclusive"
    for name, training in (("first", reference()), ("second", run(gradients=in_float32))):
        job = Job.from_json(Path("records", name, "values", records.JOB).read_text())
        write_json(Path("records", name, "float32", records.JOB), Launch("values", job, None).in_float32().job)
        write_pass(Path("records", name, "float32"), training, "main", 2)

    verdict = verdict_of(plan)

    assert verdict["status"] == status, json.dumps(verdict["findings"])
    assert results(verdict, "second")["gradients"] == "inconclusive"
    assert list(results(verdict, "second", "float32")) == ["gradients"]
