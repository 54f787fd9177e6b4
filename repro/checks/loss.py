"""The check `loss`: at every step, the loss of the global batch is the reference's."""

import math

from repro.analysis.context import CheckContext
from repro.analysis.divergence import compare_losses, loss_limit
from repro.results.finding import CheckResult, Finding


def loss(context: CheckContext) -> CheckResult:
    """Compare the loss of every step with the reference's."""
    comparison = context.comparison
    comparison.require_same_steps()
    result = compare_losses(comparison, comparison.tolerance("loss", context.invariant), len(comparison.variant.losses))
    return comparison.unless_limit_is_unproven(result, "loss")


def curve(context: CheckContext, finding: Finding) -> dict[int, tuple[float, float]]:
    """Return the difference between the losses, and its limit, at each step at which the reference's is finite."""
    comparison = context.comparison
    tolerance = comparison.tolerance("loss", context.invariant)
    return {
        step: (abs(actual - expected), loss_limit(comparison, tolerance, step))
        for step, (actual, expected) in enumerate(zip(*(side.losses for side in comparison.sides), strict=True), 1)
        if math.isfinite(expected)
    }
