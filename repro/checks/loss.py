"""The check `loss`: at every step, the loss of the global batch is the reference's."""

import math
from dataclasses import replace

from repro.analysis.calibration import LARGEST_PASS, MULTIPLE
from repro.analysis.comparison import Comparison, Tolerance, too_coarse
from repro.analysis.context import CheckContext
from repro.analysis.coverage import cut_short
from repro.analysis.divergence import compare_losses, loss_limit
from repro.results.finding import CheckResult, Coverage, Finding


def loss(context: CheckContext) -> CheckResult:
    """Compare the loss of every step with the reference's."""
    comparison = context.comparison
    comparison.require_same_steps()
    tolerance, steps = comparison.tolerance("loss", context.invariant), len(comparison.variant.losses)
    result = comparison.unless_limit_is_unproven(compare_losses(comparison, tolerance, steps), "loss")
    if result.result == "violated":
        return result
    undecided = _first_too_large_to_pass(comparison, tolerance, (result.step or steps + 1) - 1) or result
    if undecided.step == 1:
        return undecided
    last_step = undecided.step - 1 if undecided.step else steps
    limits = [_pass_limit(comparison, tolerance, step) for step in range(1, last_step + 1)]
    sizes = map(abs, comparison.reference.losses)
    smallest = max((limit / size for limit, size in zip(limits, sizes, strict=False) if size), default=0.0)
    coverage = Coverage((1, last_step), 1, 1, smallest_error=smallest)
    passed = replace(compare_losses(comparison, tolerance, last_step), coverage=coverage)
    return cut_short(passed, undecided) if undecided.step else passed


def _pass_limit(comparison: Comparison, tolerance: Tolerance, step: int) -> float:
    """Return the largest difference that passes. However noisy the reference is, that is a small share of the loss."""
    limit = loss_limit(comparison, tolerance, step)
    if comparison.noise_floor is None or tolerance.source != "calibration":
        return limit
    floor, _ = comparison.noise_floor.loss_bounds(step)
    return min(limit, max(MULTIPLE * floor, LARGEST_PASS["loss"] * abs(comparison.reference.losses[step - 1])))


def _first_too_large_to_pass(comparison: Comparison, tolerance: Tolerance, steps: int) -> CheckResult | None:
    """Return the undecided result for the first of these steps, all within their limits, that does not pass."""
    for step in range(1, steps + 1):
        actual, expected = (side.losses[step - 1] for side in comparison.sides)
        if (difference := abs(actual - expected)) > _pass_limit(comparison, tolerance, step):
            limit = loss_limit(comparison, tolerance, step)
            summary = f"at step {step} it is {actual:.6g}, and {expected:.6g} in {comparison.reference.name}"
            return too_coarse(CheckResult("violated", summary, difference, limit, tolerance.source, step))
    return None


def curve(context: CheckContext, finding: Finding) -> dict[int, tuple[float, float]]:
    """Return the difference between the losses, and its limit, at each step at which the reference's is finite."""
    comparison = context.comparison
    tolerance = comparison.tolerance("loss", context.invariant)
    return {
        step: (abs(actual - expected), loss_limit(comparison, tolerance, step))
        for step, (actual, expected) in enumerate(zip(*(side.losses for side in comparison.sides), strict=True), 1)
        if math.isfinite(expected)
    }
