"""`loss`: the float32 loss of the global batch agrees at every step."""

import math

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.values.pair import Pair
from repro.checks.values.tolerance import Tolerance, tolerance, within_its_reach


def loss(pair: Pair, invariant: Invariant) -> Answer:
    pair.require_same_steps()
    limits = tolerance(pair, invariant)
    return within_its_reach(compare_losses(pair, limits, len(pair.variant.losses)), pair, limits)


def compare_losses(pair: Pair, limits: Tolerance, steps: int) -> Answer:
    """Of the first `steps` steps: the first over its limit, or else the one with the largest difference."""
    largest = (0.0, 0.0)
    for step, (ours, theirs) in enumerate(zip(pair.variant.losses[:steps], pair.reference.losses, strict=False), 1):
        if not math.isfinite(theirs):
            raise Undecided(f"the loss of the reference, {pair.reference.name}, is {theirs} at step {step}")
        both = f"at step {step} it is {ours:.6g}, and {theirs:.6g} in {pair.reference.name}"
        if not math.isfinite(ours):
            return Answer("violated", both)
        difference, limit = abs(ours - theirs), limits.atol + limits.rtol * abs(theirs)
        if difference > limit:
            return Answer("violated", f"{both}: {difference:.2g} apart ({limits} {limit:.2g})", difference, limit)
        largest = max(largest, (difference, limit))
    return Answer(
        "held", f"all {steps} steps agree, to {largest[0]:.2g} at worst ({limits} {largest[1]:.2g})", *largest
    )
