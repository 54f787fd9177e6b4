"""`weights`: the final weights agree, measured against how far training moved them."""

import math

import numpy as np

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.tensors import Values, epsilon, norm, spacing
from repro.checks.values.errors import decide, relative_error
from repro.checks.values.estimate import Estimate, from_both, worst
from repro.checks.values.pair import Pair
from repro.checks.values.tolerance import Tolerance, tolerance, within_its_reach
from repro.contract.records import SMALL_GRADIENT


def weights(pair: Pair, invariant: Invariant) -> Answer:
    pair.require_same_shapes()
    pair.require_same_steps()
    limits = tolerance(pair, invariant)
    starts, ends = pair.reference.snapshot("start"), pair.reference.snapshot("end")
    errors, broken, sees_training = {}, [], False
    for name, tensor in pair.variant.snapshot("end").items():
        start, end = starts[name].replicas[0], ends[name].replicas[0]
        if not ends[name].finite(copies=1):
            raise Undecided(f"{name} is not finite in the reference, {pair.reference.name}")
        if not tensor.finite():
            broken.append(name)
        slack = limits.atol if limits.stated else spacing(end, tensor.first.dtype, ends[name].first.dtype)
        weight = _reliability(pair, name, len(end))
        start, end, slack = start * weight, end * weight, slack * weight
        update = norm(end - start)
        # The reference's further replicas count too: if they disagree, the variant cannot match them all.
        copies = [copy * weight for copy in [*tensor.replicas, *ends[name].replicas[1:]]]
        errors[name] = Estimate.exactly(max(relative_error(copy, end, slack, update) for copy in copies))
        if tensor.sketched and ends[name].sketched and name not in broken and ends[name].finite():
            errors[name] = _estimate([copy - end for copy in copies], slack, pair, name, limits)
        elif not ends[name].finite():
            errors[name] = Estimate.exactly(math.inf)
        sees_training |= relative_error(start, end, slack, update) > limits.rtol

    answer = decide(errors, limits, "the update", broken, pair.basis)
    if answer.result == "held" and not sees_training:
        raise Undecided("the weights moved so little that a variant that never trained would pass too")
    return within_its_reach(answer, pair, limits)


def _estimate(differences: list[Values], slack: Values, pair: Pair, name: str, limits: Tolerance) -> Estimate:
    """`differences` has the sample's, for each copy."""
    ours, theirs = (side.snapshot("end")[name] for side in (pair.variant, pair.reference))
    starts = [side.snapshot("start")[name].sketched[0] for side in (pair.variant, pair.reference)]
    wanted, head_start, dtypes = theirs.sketched[0], starts[0].minus(starts[1]), (ours.first.dtype, theirs.first.dtype)
    if limits.stated:
        all_slack = limits.atol * math.sqrt(math.prod(theirs.first.shape))
    else:  # From one start, only elements that were trained can have been rounded apart.
        alike = dtypes[0] == dtypes[1] and not head_start.any()
        all_slack = epsilon(*dtypes) * (math.sqrt(wanted.totals.trained_squares) if alike else wanted.length)
    copies = [(each, head_start) for each in ours.sketched] + [(each, 0 * head_start) for each in theirs.sketched[1:]]
    estimates, update = [], math.sqrt(wanted.totals.update_squares)
    for difference, (copy, ahead) in zip(differences, copies, strict=True):
        # Each run weighted its update by its own gradients, which could set equal weights apart.
        distance = min(copy.distance(wanted), norm(copy.rows[1] - wanted.rows[1] + ahead))
        estimates.append(from_both(difference, slack, theirs.first.stride, distance, all_slack, update))
    return worst(estimates)


def _reliability(pair: Pair, name: str, size: int) -> Values:
    """How much each element counts, from 0 to 1.

    AdamW makes a full step of any gradient, even one that is all rounding error, such as that of a key's
    bias. So an element whose gradient is small for its tensor, in both runs, counts for less.
    """
    snapshots = (side.snapshot("gradient_rms") for side in (pair.reference, pair.variant))
    sizes = [snapshot[name].replicas[0] for snapshot in snapshots if name in snapshot]
    if len(sizes) < 2 or not np.isfinite(sizes).all() or not sizes[0].any():
        return np.ones(size)
    share = np.maximum(*sizes) / (SMALL_GRADIENT * norm(sizes[0]) / size**0.5)
    return np.where(share == 0, 1, np.minimum(share, 1) ** 2)
