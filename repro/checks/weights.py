"""`weights`: the final weights agree, measured against how far training moved them."""

import numpy as np
from numpy.typing import NDArray

from repro.case.invariants import Invariant
from repro.checks.errors import relative_error, worst_tensor
from repro.checks.finding import Answer, Undecided
from repro.checks.pair import Pair
from repro.checks.tensors import norm, spacing
from repro.checks.tolerance import tolerance, within_its_reach

_NOISE_GRADIENT = 0.02
"""A gradient this far below its tensor's typical one is mostly rounding, and AdamW makes full steps of it."""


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
        kept = _meaningful(pair, name, len(end))
        start, end = start[kept], end[kept]
        slack = limits.atol if limits.stated else spacing(end, tensor.first.dtype, ends[name].first.dtype)
        update = norm(end - start)
        # The reference's further replicas count too: if they disagree, the variant cannot match them all.
        copies = [*tensor.replicas, *ends[name].replicas[1:]]
        errors[name] = max(relative_error(copy[kept], end, slack, update) for copy in copies)
        sees_training |= relative_error(start, end, slack, update) > limits.rtol

    stride = max(tensor.first.stride for tensor in ends.values())
    answer = worst_tensor(errors, limits, "the update" + ", in a sample" * (stride > 1), broken)
    if answer.result == "held" and not sees_training:
        raise Undecided("the weights moved so little that a variant that never trained would pass too")
    return within_its_reach(answer, pair, limits)


def _meaningful(pair: Pair, name: str, size: int) -> NDArray[np.bool_]:
    """The elements to compare: all but those whose gradient is noise in both runs, such as a key's bias."""
    snapshots = (side.snapshot("gradient_rms") for side in (pair.reference, pair.variant))
    sizes = [snapshot[name].replicas[0] for snapshot in snapshots if name in snapshot]
    if len(sizes) < 2 or not np.isfinite(sizes).all():
        return np.ones(size, dtype=bool)
    larger = np.maximum(*sizes)
    kept: NDArray[np.bool_] = (larger == 0) | (larger > _NOISE_GRADIENT * norm(sizes[0]) / size**0.5)
    return kept
