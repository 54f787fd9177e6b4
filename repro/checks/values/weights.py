"""`weights`: the final weights agree, measured against how far training moved them."""

import math

import numpy as np

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.sketched import MARGIN, SPARED, within_bounds
from repro.checks.tensors import Values, epsilon, norm, spacing
from repro.checks.values.errors import relative_error, worst_tensor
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
        spared = SPARED if tensor.sketched and ends[name].sketched else 0
        # The reference's further replicas count too: if they disagree, the variant cannot match them all.
        copies = [*tensor.replicas, *ends[name].replicas[1:]]
        errors[name] = max(relative_error(copy * weight, end, slack, update, spared) for copy in copies)
        if spared:
            errors[name] = math.inf if name in broken else _over_all(errors[name], pair, name, limits)
        sees_training |= relative_error(start, end, slack, update) > limits.rtol

    answer = worst_tensor(errors, limits, "the update", broken, pair.basis)
    if answer.result == "held" and not sees_training:
        raise Undecided("the weights moved so little that a variant that never trained would pass too")
    return within_its_reach(answer, pair, limits)


def _over_all(sampled: float, pair: Pair, name: str, limits: Tolerance) -> float:
    """The sample's error, kept within what the sketches allow. The slack of each element cannot be sketched."""
    ours, theirs = (side.snapshot("end")[name] for side in (pair.variant, pair.reference))
    starts = [side.snapshot("start")[name].sketched[0] for side in (pair.variant, pair.reference)]
    wanted, head_start, dtypes = theirs.sketched[0], starts[0].minus(starts[1]), (ours.first.dtype, theirs.first.dtype)
    if limits.stated:
        slack = limits.atol * math.sqrt(math.prod(theirs.first.shape))
    else:  # From one start, only elements that were trained can have been rounded apart.
        alike = dtypes[0] == dtypes[1] and not head_start.any()
        slack = epsilon(*dtypes) * (math.sqrt(wanted.totals.trained_squares) if alike else wanted.length)
    least = most = 0.0
    for tensor, first in ((ours, 0), (theirs, 1)):
        for sketched, sample in zip(tensor.sketched[first:], tensor.replicas[first:], strict=True):
            plain = sketched.distance(wanted) if sketched.finite else math.inf
            weighted = norm(sketched.rows[1] - wanted.rows[1] + (head_start if tensor is ours else 0))
            least = max(least, min(plain, weighted) / MARGIN - slack)
            most = max(most, plain * MARGIN, norm(sample - theirs.replicas[0]))
    return within_bounds(sampled, least, most, math.sqrt(wanted.totals.update_squares))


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
