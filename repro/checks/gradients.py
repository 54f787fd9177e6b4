"""The check `gradients`: each parameter gets the reference's gradient, at the same scale.

AdamW normalises its updates, so `weights` would not notice gradients that are all too large or too small.
"""

import math
from dataclasses import replace

import numpy as np

from repro.analysis import step_diff
from repro.analysis.calibration import ratio
from repro.analysis.clipping import with_clipping_norms
from repro.analysis.comparison import Comparison, Tolerance
from repro.analysis.context import CheckContext
from repro.analysis.coverage import covering, cut_short, judge_steps
from repro.analysis.step_diff import compare_step, describe_gradients, format_error
from repro.analysis.tensor_error import ErrorRange, judge_errors, nonfinite_tensors, relative_error, sampled_error
from repro.protocol.records import BUCKETS, Totals
from repro.results.finding import CheckResult, Finding, Inconclusive, attempt
from repro.results.tensors import Sketched, Values, norm

_PROJECTED_SIZE = 4096


def gradients(context: CheckContext) -> CheckResult:
    """Compare the gradients of every step.

    A stated or a default limit applies to the elements of the first step. Later steps drift apart, so each of those
    gets the limit that the noise explains, unless a stated one is wider.
    """
    comparison = context.comparison
    comparison.require_same_shapes()
    tolerance = comparison.tolerance("gradients", context.invariant)
    if tolerance.source == "calibration":
        result = judge_steps(comparison, "gradients", describe_gradients)
    elif (result := _first_step(comparison, tolerance)).result == "held" and comparison.variant.job.training.steps > 1:
        stated = tolerance if tolerance.source == "case" else None
        result = _joined(result, attempt(judge_steps, comparison, "gradients", describe_gradients, stated, 2))
    if result.coverage and not result.coverage.tensors and tolerance.source != "case":
        raise Inconclusive("the limits are so wide that a variant with no gradients would pass too")
    return with_clipping_norms(result, comparison, tolerance)


def _joined(first: CheckResult, later: CheckResult) -> CheckResult:
    """Return the result of all steps, given a pass of the first step and the result of the later ones."""
    if later.result == "violated":
        return later
    if not (first.coverage and later.coverage):
        if later.step:
            return cut_short(first, later, is_stated=first.limit_from == "case")
        return replace(first, gap=f"the later steps could not be compared, since {later.summary}; set max_iters to 1")
    uncovered = first.uncovered | later.uncovered
    smallest = max(first.coverage.smallest_error, later.coverage.smallest_error)
    tensors = first.coverage.of_tensors - len(uncovered)
    coverage = replace(first.coverage, steps=later.coverage.steps, tensors=tensors, smallest_error=smallest)
    joined = replace(first, summary=f"at step 1, {first.summary}; {later.summary}", coverage=coverage)
    return replace(joined, uncovered=uncovered, gap=later.gap, is_too_coarse=later.is_too_coarse)


def curve(context: CheckContext, finding: Finding) -> dict[int, tuple[float, float]]:
    """Return the error and the limit of the worst gradient at each step, or without a calibration the finding's."""
    if finding.limit_from != "calibration":
        return {finding.step or 1: (math.inf if finding.value is None else finding.value, finding.limit or 0)}
    steps = range(1, context.comparison.steps_compared + 1)
    by_step = (compare_step(context.comparison, step, "gradients") for step in steps)
    worst = (max(diffs, key=lambda diff: ratio(diff.error, diff.limit)) for diffs in by_step if diffs)
    return {diff.step: (diff.error, diff.limit) for diff in worst}


def _first_step(comparison: Comparison, tolerance: Tolerance) -> CheckResult:
    """Compare the snapshots of the first step's gradients, with one limit for all.

    A gradient that a snapshot lacks counts as zeros, because wrappers give an unused gradient as None or as zeros.
    """
    actual, expected = (side.snapshot("gradients") for side in comparison.sides)
    reference, atol = comparison.reference, tolerance.atol
    no_sketch = [Sketched(Totals(0, 0.0), np.zeros((1, BUCKETS)))]
    noise_only = set() if tolerance.source == "case" else comparison.noise_only
    errors, smallest_errors, nonfinite, projections = {}, {}, [], []
    for name, weight in reference.snapshot("start").items():
        zeros, elements = [np.zeros(weight.first.sample_size)], math.prod(weight.first.shape)
        replicas, (wanted, *_) = (side[name].replicas if name in side else zeros for side in (actual, expected))
        if name in expected and not expected[name].finite(copies=1):
            raise Inconclusive(f"the gradient of {name} is not finite in the reference, {reference.name}")
        if name in actual and not actual[name].finite():
            nonfinite.append(name)
            continue
        # A gradient that may be only rounding error is measured against the size of a typical one.
        least_rms = comparison.typical_first_gradient if name in noise_only else 0.0
        if weight.sketched:
            sketches, (target, *_) = (side[name].sketched if name in side else no_sketch for side in (actual, expected))
            size, slack, stride = target.length, atol * math.sqrt(elements), weight.first.stride
            scale = max(size, least_rms * math.sqrt(elements))
            ranges = [
                sampled_error(sample - wanted, atol, stride, sketch.distance(target), slack, scale)
                for sample, sketch in zip(replicas, sketches, strict=True)
            ]
            projected = sketches[0].rows[0], target.rows[0]
        else:
            size, slack = norm(wanted), atol * math.sqrt(len(wanted))
            scale = max(size, least_rms * math.sqrt(len(wanted)))
            ranges = [ErrorRange.exactly(relative_error(values, wanted, atol, scale)) for values in replicas]
            projected = _shortened(replicas[0]), _shortened(wanted)
        errors[name] = ErrorRange.worst(ranges)
        smallest_errors[name] = math.inf if name in noise_only else tolerance.rtol + (slack / size if size else 0.0)
        projections.append((*projected, tolerance.rtol * scale))
    if nonfinite:
        return replace(nonfinite_tensors(nonfinite, len(errors) + len(nonfinite), "nonfinite_gradient"), step=1)
    if not any(wanted.any() for _, wanted, _ in projections):
        raise Inconclusive(f"the reference, {reference.name}, has no gradients")

    result = judge_errors(errors, tolerance, "the gradient", comparison.sampling_note)
    if result.result != "violated":
        return covering(result, 1, smallest_errors, comparison.is_sampled) if result.result == "held" else result
    if result.value and (factor := step_diff.common_factor(projections)):
        code, text = step_diff.describe_scaling(factor, comparison)
        summary = f"{text} (error {format_error(result.value)}, {tolerance} {tolerance.rtol:g})"
        return replace(result, summary=summary, step=1, code=code)
    return comparison.unless_limit_is_unproven(replace(result, step=1, code="gradient_mismatch"), "gradients")


def _shortened(values: Values) -> Values:
    """Return a few thousand sums with random signs, which keep L2 distances and take little memory."""
    if len(values) <= _PROJECTED_SIZE:
        return values
    signed = values * np.random.default_rng(0).choice([-1.0, 1.0], len(values))
    return np.bincount(np.arange(len(values)) % _PROJECTED_SIZE, signed).astype(np.float64)
