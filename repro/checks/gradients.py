"""The check `gradients`: each parameter gets the reference's gradient, at the same scale.

AdamW normalises its updates, so `weights` would not notice gradients that are all too large or too small.
"""

import math
from dataclasses import replace

import numpy as np

from repro.analysis import step_diff
from repro.analysis.calibration import ratio
from repro.analysis.comparison import Comparison, Tolerance
from repro.analysis.context import CheckContext
from repro.analysis.step_diff import compare_step, format_error
from repro.analysis.tensor_error import ErrorRange, judge_errors, nonfinite_tensors, relative_error, sampled_error
from repro.protocol.records import BUCKETS, Totals
from repro.results.finding import CheckResult, Finding, Inconclusive
from repro.results.tensors import Sketched, norm
from repro.utils.text import count


def gradients(context: CheckContext) -> CheckResult:
    """Compare the gradients of every step if the limits are calibrated, and otherwise those of the first step.

    Later steps drift apart by more than any one fixed limit could allow for.
    """
    comparison = context.comparison
    comparison.require_same_shapes()
    tolerance = comparison.tolerance("gradients", context.invariant)
    return (_every_step if tolerance.source == "calibration" else _first_step)(comparison, tolerance)


def curve(context: CheckContext, finding: Finding) -> dict[int, tuple[float, float]]:
    """Return the error and the limit of the worst gradient at each step that the finding judged."""
    if finding.limit_from != "calibration":
        return {1: (math.inf if finding.value is None else finding.value, finding.limit or 0)}
    steps = range(1, context.comparison.steps_compared + 1)
    by_step = (compare_step(context.comparison, step, "gradients") for step in steps)
    worst = (max(diffs, key=lambda diff: ratio(diff.error, diff.limit)) for diffs in by_step if diffs)
    return {diff.step: (diff.error, diff.limit) for diff in worst}


def _every_step(comparison: Comparison, tolerance: Tolerance) -> CheckResult:
    """Compare the sketches of the gradients step by step, each with its own calibrated limit."""
    steps, reference, agreeing = comparison.steps_compared, comparison.reference, []
    for step in range(1, steps + 1):
        for name, row in reference.history.at(step, "gradients").items():
            if not row.finite:
                raise Inconclusive(f"the gradient of {name} is not finite in the reference, {reference.name}")
        diffs = compare_step(comparison, step, "gradients")
        if first := step_diff.first_over_limit(diffs):
            value = first.error if math.isfinite(first.error) else None
            figures = f" (error {format_error(value)}, {tolerance} {first.limit:.2g})" if value else ""
            code, text = step_diff.describe_gradients(diffs, comparison)
            summary = f"at step {step}, {text}{figures}"
            result = CheckResult("violated", summary, value, first.limit, "calibration", step, first.name, code)
            # Rounding cannot scale every gradient by one factor.
            return result if step_diff.factor_of(diffs) else comparison.unless_limit_is_unproven(result, "gradients")
        agreeing += [diff for diff in diffs if diff.expected.sketch.any()]
    if not agreeing:
        raise Inconclusive(f"the reference, {reference.name}, has no gradients")
    if all(diff.limit >= 1 for diff in agreeing):
        raise Inconclusive("rounding is so large here that a variant with no gradients would pass too")
    nearest = max(agreeing, key=lambda diff: diff.error / diff.limit)
    which = "the first" if steps < comparison.variant.job.training.steps else "all"
    figures = f"{format_error(nearest.error)} times the gradient at worst ({tolerance} {nearest.limit:.2g})"
    summary = f"{which} {count(steps, 'step')} agree, to {figures}"
    return CheckResult("held", summary, nearest.error, nearest.limit, "calibration", tensor=nearest.name)


def _first_step(comparison: Comparison, tolerance: Tolerance) -> CheckResult:
    """Compare the snapshots of the first step's gradients, with one limit for all.

    A gradient that a snapshot lacks counts as zeros, because wrappers give an unused gradient as None or as zeros.
    """
    actual, expected = (side.snapshot("gradients") for side in comparison.sides)
    reference, atol = comparison.reference, tolerance.atol
    no_sketch = [Sketched(Totals(0, 0.0), np.zeros((1, BUCKETS)))]
    errors, nonfinite, first_replicas = {}, [], []
    for name, weight in reference.snapshot("start").items():
        zeros = [np.zeros_like(weight.replicas[0])]
        replicas, (wanted, *_) = (side[name].replicas if name in side else zeros for side in (actual, expected))
        if name in expected and not expected[name].finite(copies=1):
            raise Inconclusive(f"the gradient of {name} is not finite in the reference, {reference.name}")
        if name in actual and not actual[name].finite():
            nonfinite.append(name)
        ranges = [ErrorRange.exactly(relative_error(values, wanted, atol, norm(wanted))) for values in replicas]
        if weight.sketched and name not in nonfinite:
            sketches, (target, *_) = (side[name].sketched if name in side else no_sketch for side in (actual, expected))
            stride, total_slack = weight.first.stride, atol * math.sqrt(math.prod(weight.first.shape))
            ranges = [
                sampled_error(sample - wanted, atol, stride, sketch.distance(target), total_slack, target.length)
                for sample, sketch in zip(replicas, sketches, strict=True)
            ]
            replicas, wanted = [sketches[0].rows[0]], target.rows[0]
        errors[name] = ErrorRange.worst(ranges)
        first_replicas.append((replicas[0], wanted, tolerance.rtol * norm(wanted)))
    if not any(wanted.any() for _, wanted, _ in first_replicas):
        raise Inconclusive(f"the reference, {reference.name}, has no gradients")
    if nonfinite:
        return replace(nonfinite_tensors(nonfinite, len(errors), "nonfinite_gradient"), step=1)

    result = judge_errors(errors, tolerance, "the gradient", comparison.sampling_note)
    if result.result != "violated":
        return result
    if result.value and (factor := step_diff.common_factor(first_replicas)):
        code, text = step_diff.describe_scaling(factor, comparison)
        summary = f"{text} (error {format_error(result.value)}, {tolerance} {tolerance.rtol:g})"
        return replace(result, summary=summary, step=1, code=code)
    return comparison.unless_limit_is_unproven(replace(result, step=1, code="gradient_mismatch"), "gradients")
