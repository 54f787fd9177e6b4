"""`loss`: the loss of the global batch agrees at every step."""

import math

from repro.analysis.comparison import Comparison
from repro.analysis.precision import MULTIPLE
from repro.analysis.step_diff import inherited
from repro.analysis.tolerance import Tolerance, tolerance, within_its_reach
from repro.case.invariants import Invariant
from repro.results.finding import CheckResult, Inconclusive


def loss(pair: Comparison, invariant: Invariant) -> CheckResult:
    pair.require_same_steps()
    answer = compare_losses(pair, tolerance(pair, invariant), len(pair.variant.losses))
    return within_its_reach(answer, pair, "loss")


def compare_losses(pair: Comparison, limits: Tolerance, steps: int) -> CheckResult:
    """Of the first `steps` steps: the first over its limit, or else the one that is nearest to it."""
    nearest = (0.0, 0.0, 0.0)
    for step, (ours, theirs) in enumerate(zip(pair.variant.losses[:steps], pair.reference.losses, strict=False), 1):
        if not math.isfinite(theirs):
            raise Inconclusive(f"the loss of the reference, {pair.reference.name}, is {theirs} at step {step}")
        both = f"at step {step} it is {ours:.6g}, and {theirs:.6g} in {pair.reference.name}"
        if not math.isfinite(ours):
            return CheckResult("violated", both, step=step)
        difference, limit = abs(ours - theirs), loss_limit(pair, limits, step, theirs)
        if difference > limit:
            summary = f"{both}: {difference:.2g} apart ({limits} {limit:.2g})"
            return CheckResult("violated", summary, difference, limit, limits.source, step)
        nearest = max(nearest, (difference / limit if limit else 0.0, difference, limit))
    _, difference, limit = nearest
    summary = f"all {steps} steps agree, to {difference:.2g} at worst ({limits} {limit:.2g})"
    return CheckResult("held", summary, difference, limit, limits.source)


def loss_limit(pair: Comparison, limits: Tolerance, step: int, theirs: float) -> float:
    yardstick = pair.yardstick if limits.source == "calibration" else None
    if yardstick is None:
        return limits.atol + limits.rtol * abs(theirs)
    floor, cap = yardstick.loss_bounds(step)
    # One number's error is often small by chance, so the next steps count too.
    own = yardstick.largest_loss_error(step + 3, cap)
    return MULTIPLE * min(cap, max(own, floor, inherited(pair, step) * yardstick.sensitivity))
