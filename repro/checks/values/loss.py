"""`loss`: the loss of the global batch agrees at every step."""

import math

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.values.departures import inherited
from repro.checks.values.pair import Pair
from repro.checks.values.precision import MULTIPLE
from repro.checks.values.tolerance import Tolerance, tolerance, within_its_reach


def loss(pair: Pair, invariant: Invariant) -> Answer:
    pair.require_same_steps()
    answer = compare_losses(pair, tolerance(pair, invariant), len(pair.variant.losses))
    return within_its_reach(answer, pair, "loss")


def compare_losses(pair: Pair, limits: Tolerance, steps: int) -> Answer:
    """Of the first `steps` steps: the first over its limit, or else the one that is nearest to it."""
    nearest = (0.0, 0.0, 0.0)
    for step, (ours, theirs) in enumerate(zip(pair.variant.losses[:steps], pair.reference.losses, strict=False), 1):
        if not math.isfinite(theirs):
            raise Undecided(f"the loss of the reference, {pair.reference.name}, is {theirs} at step {step}")
        both = f"at step {step} it is {ours:.6g}, and {theirs:.6g} in {pair.reference.name}"
        if not math.isfinite(ours):
            return Answer("violated", both, step=step)
        difference, limit = abs(ours - theirs), loss_limit(pair, limits, step, theirs)
        if difference > limit:
            summary = f"{both}: {difference:.2g} apart ({limits} {limit:.2g})"
            return Answer("violated", summary, difference, limit, limits.source, step)
        nearest = max(nearest, (difference / limit if limit else 0.0, difference, limit))
    _, difference, limit = nearest
    summary = f"all {steps} steps agree, to {difference:.2g} at worst ({limits} {limit:.2g})"
    return Answer("held", summary, difference, limit, limits.source)


def loss_limit(pair: Pair, limits: Tolerance, step: int, theirs: float) -> float:
    yardstick = pair.yardstick if limits.source == "calibration" else None
    if yardstick is None:
        return limits.atol + limits.rtol * abs(theirs)
    floor, cap = yardstick.loss_bounds(step)
    # One number's error is often small by chance, so the next steps count too.
    own = yardstick.largest_loss_error(step + 3, cap)
    return MULTIPLE * min(cap, max(own, floor, inherited(pair, step) * yardstick.sensitivity))
