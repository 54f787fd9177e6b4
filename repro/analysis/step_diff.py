"""Which tensors of a step lie further from the reference's than rounding explains."""

import math
from dataclasses import dataclass

from repro.analysis.calibration import Error
from repro.analysis.comparison import Comparison
from repro.analysis.precision import BOUNDS, MULTIPLE
from repro.protocol.records import Stage
from repro.results.history import HistoryRow
from repro.results.tensors import epsilon

_FLIPS = 4
"""So many elements of a tensor may take an Adam step the other way, since their gradients were near 0."""


@dataclass(frozen=True)
class TensorDiff:
    name: str
    step: int
    ours: HistoryRow
    theirs: HistoryRow
    error: float
    limit: float
    unit: float
    """What both are shares of: the length of the reference's tensor, or for weights of its update."""

    @property
    def departs(self) -> bool:
        return self.error > self.limit


def compare_step(pair: Comparison, step: int, stage: Stage, forgiving: bool = True) -> list[TensorDiff]:
    """In the order of execution. Tensors that are not finite in the reference are left out."""
    ours, theirs = pair.variant.history, pair.reference.history
    if stage == "forward":
        alike = pair.variant.job.training.micro_batch_size == pair.reference.job.training.micro_batch_size
        names = [name for name in theirs.at(step, stage) if alike and name in ours.at(step, stage)]
    else:
        names = pair.in_order(theirs.at(step, stage) | ours.at(step, stage), stage)
    errors = pair.yardstick.errors(stage, step) if pair.yardstick else {}
    bounds = BOUNDS[pair.precision]["weights" if stage == "update" else "gradients"]
    least = 0.0 if stage == "update" else inherited(pair, step)
    compared = []
    for name in names:
        row, wanted = ours.row(step, stage, name), theirs.row(step, stage, name)
        if not wanted.finite:
            continue
        size = wanted.distance(theirs.row(0, stage, name)) if stage == "update" else wanted.length
        likely, scale = (errors[name].likely, errors[name].scale) if name in errors else (bounds.default / MULTIPLE, 0)
        scale = max(scale, size)
        limit = MULTIPLE * max(likely, least) * scale
        if stage == "update":
            if pair.yardstick and name in pair.yardstick.all_rounding:
                continue
            limit += _rounding_of_weights(pair, wanted, step, forgiving)
        if stage == "gradients" and name in errors and _is_absent(pair, name, step, errors[name]):
            limit = min(limit, size / 2)
        distance = row.distance(wanted)
        if stage == "forward" and row.entry.elements != wanted.entry.elements:
            distance = math.inf
        unit = size if size > limit or not scale else scale
        shares = [each / unit if unit else (math.inf if each else 0.0) for each in (distance, limit)]
        compared.append(TensorDiff(name, step, row, wanted, shares[0], shares[1], unit))
    return compared


def _is_absent(pair: Comparison, name: str, step: int, error: Error) -> bool:
    """However small a gradient is beside the others, it must be there if the reference has it right."""
    ours, theirs = (side.history.row(step, "gradients", name) for side in (pair.variant, pair.reference))
    cancelled = ours.entry.elements == 1  # One number can come to 0 by rounding.
    return not (ours.sketch.any() or cancelled) and MULTIPLE * error.own * error.scale < theirs.length


def inherited(pair: Comparison, step: int) -> float:
    """How far the weights lay apart before the step, as a share of them: equal work on them differs by as much."""
    ours, theirs = (
        side.history.at(min(step - 1, pair.steps_compared), "update") for side in (pair.variant, pair.reference)
    )
    both = [(ours[name], row) for name, row in theirs.items() if name in ours and row.finite]
    distance, length = math.hypot(*(a.distance(b) for a, b in both)), math.hypot(*(b.length for _, b in both))
    ceiling = BOUNDS[pair.precision]["gradients"].cap / (1 if pair.precision == "float32" else 10)
    return min(distance / length, ceiling) if length and step > 1 else 0.0


def _rounding_of_weights(pair: Comparison, wanted: HistoryRow, step: int, forgiving: bool) -> float:
    job, dtypes = pair.reference.job, (pair.reference.dtype, pair.variant.dtype)
    stored = epsilon(*dtypes) * wanted.length
    if dtypes[0] == dtypes[1] != "float32":  # Nearly all elements are rounded alike; a few are not.
        stored *= min(1, math.sqrt(_FLIPS * step / max(1, wanted.entry.elements)))
    flips = 2 * job.training.learning_rate * math.sqrt(_FLIPS) * (forgiving and job.optimizer.name != "sgd")
    return stored + flips
