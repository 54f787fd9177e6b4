"""The check `weights`: the weights are the reference's, measured against how far training moved them."""

import math
from dataclasses import replace
from statistics import median

from repro.analysis.calibration import LARGEST_PASS, MULTIPLE, NoiseFloor
from repro.analysis.comparison import Comparison, Tolerance, too_coarse
from repro.analysis.context import CheckContext
from repro.analysis.coverage import covering, cut_short, judge_steps
from repro.analysis.divergence import in_update
from repro.analysis.step_diff import TensorDiff, describe_gradients
from repro.analysis.tensor_error import judge_errors, nonfinite_tensors, reference_weight_errors, weight_errors
from repro.results.finding import CheckResult, Inconclusive, attempt


def weights(context: CheckContext) -> CheckResult:
    """Compare the final weights element by element and those of every step by their sketches.

    The elements show a small error. The sketches show a large one wherever it is, and however short-lived.
    """
    comparison = context.comparison
    comparison.require_same_shapes()
    comparison.require_same_steps()
    tolerance = comparison.tolerance("weights", context.invariant)
    at_end = _final_weights(comparison, tolerance)
    if at_end.result == "violated":
        reason = "the gradients had drifted apart too, and the noise was not measured"
        return too_coarse(at_end, reason) if _may_have_drifted(comparison, at_end) else at_end
    stated = tolerance if tolerance.source == "case" else None
    by_step = attempt(judge_steps, comparison, "update", _describe_weights, stated)
    if by_step.result == "violated":
        return by_step
    if at_end.result == "held":  # The final weights hold what every step did, so they cover the run.
        # Older records have only a sample of a large final weight, and then the history has to vouch for the rest.
        ends = comparison.reference.snapshot("end").values()
        lacks_sketches = any(end.first.is_sampled and not end.sketched for end in ends)
        return by_step if lacks_sketches and not stated and (by_step.is_too_coarse or by_step.gap) else at_end
    last_step = comparison.variant.job.training.steps - 1
    if not (at_end.is_too_coarse and last_step and by_step.coverage and by_step.coverage.tensors):
        return at_end
    if by_step.gap:
        return replace(by_step, is_too_coarse=True)
    coverage = replace(by_step.coverage, steps=(1, last_step))
    earlier = replace(by_step, summary="the weights agree until the last step", coverage=coverage)
    return cut_short(earlier, replace(at_end, summary=f"at the end, {at_end.summary}"))


def _may_have_drifted(comparison: Comparison, violation: CheckResult) -> bool:
    """Return whether unmeasured noise could have grown into a violation, as gradients that are undecided suggest."""
    if violation.limit_from != "default" or violation.value is None or not comparison.began_alike:
        return False
    return attempt(judge_steps, comparison, "gradients", describe_gradients).is_too_coarse


def _describe_weights(diffs: list[TensorDiff], comparison: Comparison) -> tuple[str, str]:
    first = next(diff for diff in diffs if diff.exceeds_limit)
    return "weight_mismatch" if first.actual.finite else "nonfinite_weight", in_update(first, comparison).text


def _final_weights(comparison: Comparison, tolerance: Tolerance) -> CheckResult:
    """Compare the last snapshots. A pass counts only if a variant that never trained would have failed."""
    ends, steps = comparison.reference.snapshot("end"), comparison.reference.job.training.steps
    if names := [name for name, tensor in ends.items() if not tensor.finite(copies=1)]:
        raise Inconclusive(f"{names[0]} is not finite in the reference, {comparison.reference.name}")
    passing = tolerance
    if tolerance.source == "calibration" and comparison.noise_floor:
        limits = _calibrated_limits(comparison, comparison.noise_floor)
        tolerance = replace(tolerance, by_tensor=limits)
        passing = replace(tolerance, by_tensor={name: min(limits[name], LARGEST_PASS["weights"]) for name in limits})
    errors = weight_errors(comparison, tolerance)
    if not errors:
        raise Inconclusive("every gradient is only rounding error, so the updates are too")
    if nonfinite := [name for name, tensor in comparison.variant.snapshot("end").items() if not tensor.finite()]:
        return nonfinite_tensors(nonfinite, len(errors), "nonfinite_weight")
    ranges = {name: weight.error for name, weight in errors.items()}
    result = judge_errors(ranges, tolerance, "the update", comparison.sampling_note)
    if result.result != "held":
        return comparison.unless_limit_is_unproven(replace(result, code="weight_mismatch"), "weights")
    if large := [name for name in ranges if ranges[name].upper > passing.rtol_of(name)]:
        name = max(large, key=lambda name: ranges[name].estimate)
        error, limit = ranges[name].estimate, tolerance.rtol_of(name)
        summary = f"{name} differs by {error:.2g} times the update ({tolerance} {limit:.2g})"
        return too_coarse(CheckResult("violated", summary, error, limit, tolerance.source, tensor=name))
    if all(weight.untrained <= passing.rtol_of(name) for name, weight in errors.items()):
        summary = "the weights moved so little that a variant that never trained would pass too"
        return CheckResult("inconclusive", summary, is_too_coarse=tolerance.source != "case")
    smallest_errors = {name: passing.rtol_of(name) + weight.slack for name, weight in errors.items()}
    return covering(result, steps, dict.fromkeys(ends, math.inf) | smallest_errors, comparison.is_sampled)


def _calibrated_limits(comparison: Comparison, noise_floor: NoiseFloor) -> dict[str, float]:
    """Return each weight's relative limit. It rests on no less than the median weight's error and the floor."""
    errors, steps = reference_weight_errors(noise_floor), noise_floor.reference.job.training.steps
    typical = median([error for error in errors.values() if error] or [0.0])
    inherited = max(comparison.amplified_error(steps), comparison.norm_error(steps))
    floor = max(noise_floor.bounds["weights"].floor, typical, inherited)
    return {name: MULTIPLE * max(error, floor) for name, error in errors.items()}
