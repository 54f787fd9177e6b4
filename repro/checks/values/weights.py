"""`weights`: the final weights agree, measured against how far training moved them."""

import numpy as np

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.tensors import Values, norm, spacing
from repro.checks.values.errors import relative_error, worst_tensor
from repro.checks.values.pair import Pair
from repro.checks.values.tolerance import tolerance, within_its_reach

_SMALL_GRADIENT = 0.25
"""As a share of the tensor's root mean square."""


def weights(pair: Pair, invariant: Invariant) -> Answer:
    pair.require_same_shapes()
    pair.require_same_steps()
    limits = tolerance(pair, invariant)
    starts, ends = pair.reference.snapshot("start"), pair.reference.snapshot("end")
    errors, broken, sees_training = {}, [], False
    for name, tensor in pair.variant.snapshot("end").items():
        start, end = starts[name].replicas[0], ends[name].replicas[0]
        if not np.isfinite(end).all():
            raise Undecided(f"{name} is not finite in the reference, {pair.reference.name}")
        if not all(np.isfinite(copy).all() for copy in tensor.replicas):
            broken.append(name)
        slack = limits.atol if limits.stated else spacing(end, tensor.first.dtype, ends[name].first.dtype)
        weight = _reliability(pair, name, len(end))
        start, end, slack = start * weight, end * weight, slack * weight
        update = norm(end - start)
        # The reference's further replicas count too: if they disagree, the variant cannot match them all.
        copies = [*tensor.replicas, *ends[name].replicas[1:]]
        errors[name] = max(relative_error(copy * weight, end, slack, update) for copy in copies)
        sees_training |= relative_error(start, end, slack, update) > limits.rtol

    answer = worst_tensor(errors, limits, "the update", broken, pair.sampled)
    if answer.result == "held" and not sees_training:
        raise Undecided("the weights moved so little that a variant that never trained would pass too")
    return within_its_reach(answer, pair, limits)


def _reliability(pair: Pair, name: str, size: int) -> Values:
    """How much each element counts, from 0 to 1.

    AdamW makes a full step of any gradient, even one that is all rounding error, such as that of a key's
    bias. So an element whose gradient is small for its tensor, in both runs, counts for less.
    """
    snapshots = (side.snapshot("gradient_rms") for side in (pair.reference, pair.variant))
    sizes = [snapshot[name].replicas[0] for snapshot in snapshots if name in snapshot]
    if len(sizes) < 2 or not np.isfinite(sizes).all() or not sizes[0].any():
        return np.ones(size)
    share = np.maximum(*sizes) / (_SMALL_GRADIENT * norm(sizes[0]) / size**0.5)
    return np.where(share == 0, 1, np.minimum(share, 1) ** 2)
