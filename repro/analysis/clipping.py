"""Compares the norm by which the gradients were clipped. A wrong one hardly shows in the updates that Adam makes."""

import math
from dataclasses import replace

from repro.analysis.calibration import MULTIPLE
from repro.analysis.comparison import Comparison, Tolerance
from repro.analysis.step_diff import compare_step
from repro.results.finding import CheckResult
from repro.results.tensors import MARGIN, epsilon

_LEAST_RTOL = 1e-4
"""A float32 sum of the squares of millions of elements is only this exact, and its order depends on the sharding."""


def with_clipping_norms(of_gradients: CheckResult, comparison: Comparison, tolerance: Tolerance) -> CheckResult:
    """Return the result for the gradients, unless a norm was wrong at a step up to which the gradients agreed."""
    if not all(side.job.training.grad_clip for side in comparison.sides):
        return of_gradients
    last_step = of_gradients.coverage.steps[1] if of_gradients.coverage else (of_gradients.step or 1) - 1
    for step in range(1, min(last_step, comparison.steps_compared) + 1):
        expected = comparison.reference.steps[step - 1][0].grad_norm or 0.0
        limit = _limit(comparison, tolerance, step, expected)
        for rank, record in enumerate(comparison.variant.steps[step - 1]):
            actual = record.grad_norm or 0.0
            if math.isfinite(expected) and not (error := abs(actual - expected)) <= limit:
                norms = f"a norm of {actual:.6g}, and {comparison.reference.name} by {expected:.6g}"
                summary = f"at step {step} the gradients agree, but rank {rank} clips them by {norms}"
                value = error if math.isfinite(error) else None
                return CheckResult(
                    "violated", summary, value, limit, tolerance.source, step, None, "wrong_norm", "gradients"
                )
    if of_gradients.result != "held":
        return of_gradients
    return replace(of_gradients, summary=f"{of_gradients.summary}; so do the norms that they are clipped by")


def _limit(comparison: Comparison, tolerance: Tolerance, step: int, norm: float) -> float:
    """Return how far the norms may differ: by the distance between the two sets of gradients, and by rounding."""
    distance = math.hypot(*(diff.error * diff.unit for diff in compare_step(comparison, step, "gradients")))
    rounding = max(_LEAST_RTOL, MULTIPLE * epsilon(*(side.dtype for side in comparison.sides)))
    rounding = max(rounding, MULTIPLE * comparison.norm_error(step))
    stated = tolerance.rtol if tolerance.source == "case" else 0.0
    return 2 * MARGIN * distance + max(rounding, stated) * norm
