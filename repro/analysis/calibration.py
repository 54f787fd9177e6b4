"""The reference's own rounding error, measured against its repetition in a higher precision."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from statistics import median

from repro.analysis.precision import BOUNDS, MULTIPLE, coarsest
from repro.protocol import records
from repro.protocol.job import Role, precise_pass
from repro.results.failures import first_failure
from repro.results.finding import Inconclusive
from repro.results.reader import PassRecords
from repro.results.tensors import epsilon, norm

_FEW = 32
"""The error of a tensor with fewer elements, and its length, may both be small by chance."""
_KINK = 0.125
"""The most that crossed kinks are taken to explain."""
_FAINT = 0.01
"""As a share of a typical gradient."""


@dataclass(frozen=True)
class Error:
    """Of one tensor at one step."""

    scale: float
    """The length that the others are shares of."""
    own: float
    likely: float
    """The largest of its own so far, of the median tensor's and of the floor, but no more than the cap."""


class NoiseFloor:
    def __init__(self, reference: PassRecords, precise: PassRecords, record: records.CalibrationRecord) -> None:
        self.reference, self.precise, self.record = reference, precise, record
        self.precision = coarsest(reference.job.device, reference.dtype, record.autocast)
        self.bounds = BOUNDS[self.precision]
        self.steps = min(reference.history.steps, precise.history.steps)
        self._kinks = _largest_so_far(record.kinks.get(self.precision, []))
        self._errors: dict[records.Stage, list[dict[str, Error]]] = {}

    def kink(self, step: int) -> float:
        """The error of a gradient, should every ReLU input that is within rounding of 0 have crossed it so far."""
        return min(_KINK, math.sqrt(self._kinks[min(step, len(self._kinks) - 1)]))

    def cap(self, check: str, step: int) -> float:
        return max(self.bounds[check].cap, MULTIPLE * self.kink(step) * (check != "loss"))

    def errors(self, stage: records.Stage, step: int) -> dict[str, Error]:
        if stage not in self._errors:
            self._errors[stage] = self._series(stage)
        return self._errors[stage][step - 1] if step <= self.steps else {}

    def _series(self, stage: records.Stage) -> list[dict[str, Error]]:
        check, series = "weights" if stage == "update" else "gradients", []
        scales: dict[str, float] = {}
        largest: dict[str, float] = {}
        for step in range(1, self.steps + 1):
            own = {}
            for name, scale in self._scales(stage, step).items():
                scales[name] = max(scale, scales.get(name, 0.0))
                ours, exact = (each.history.row(step, stage, name) for each in (self.reference, self.precise))
                own[name] = _share(ours.distance(exact), scales[name])
                largest[name] = max(own[name], largest.get(name, 0.0))
            usual = median(largest.values()) if largest else 0.0
            least, cap = (
                max(self.bounds[check].floor, usual, self.kink(step) * (stage != "forward")),
                self.cap(check, step),
            )
            series.append({name: Error(scales[name], own[name], min(cap, max(largest[name], least))) for name in own})
        return series

    def _scales(self, stage: records.Stage, step: int) -> dict[str, float]:
        history = self.precise.history
        rows = {name: row for name, row in history.at(step, stage).items() if row.finite}
        if stage == "update":
            return {name: row.distance(history.row(0, stage, name)) for name, row in rows.items()}
        scales = {name: row.length for name, row in rows.items()}
        if stage == "forward" or not rows:
            return scales
        typical, whole = self._typical(step), math.hypot(*scales.values())
        for name, row in rows.items():
            if name in self.all_rounding or row.entry.elements < _FEW:
                scales[name] = max(scales[name], typical * math.sqrt(row.entry.elements))
            if row.entry.elements < _FEW:
                scales[name] = max(scales[name], whole / 10)
        return scales

    def _typical(self, step: int) -> float:
        """The size of a gradient's element."""
        rows = self.precise.history.at(step, "gradients").values()
        sizes = [row.length / math.sqrt(row.entry.elements) for row in rows if row.finite and row.length]
        return median(sizes) if sizes else 0.0

    @cached_property
    def all_rounding(self) -> set[str]:
        """The parameters whose true gradient is next to nothing, such as a key's bias."""
        found, cap = set(), self.bounds["gradients"].cap
        for step in range(1, self.steps + 1):
            faint = _FAINT * self._typical(step)
            for name, exact in self.precise.history.at(step, "gradients").items():
                ours = self.reference.history.row(step, "gradients", name)
                small = max(exact.length, ours.length * _FAINT) < faint * math.sqrt(exact.entry.elements)
                if small and ours.distance(exact) > cap / MULTIPLE * exact.length:
                    found.add(name)
        return found

    @cached_property
    def sensitivity(self) -> float:
        """How far the loss moves if every weight is off by a random share of itself, over that share."""
        start, gradients = self.precise.snapshot("start"), self.precise.snapshot("gradients")
        parts = [
            norm(start[name].replicas[0] * each.replicas[0]) * math.sqrt(each.first.stride)
            for name, each in gradients.items()
            if name in start and each.finite()
        ]
        return math.hypot(*parts)

    @cached_property
    def loss_errors(self) -> list[float]:
        both = zip(self.reference.losses, self.precise.losses, strict=True)
        return [abs(ours - exact) if math.isfinite(ours - exact) else math.inf for ours, exact in both]

    @cached_property
    def _loss_errors_so_far(self) -> list[float]:
        return _largest_so_far(self.loss_errors)

    def largest_loss_error(self, steps: int, cap: float) -> float:
        """Of those in the first `steps` steps that are no more than `cap`."""
        largest = self._loss_errors_so_far[min(steps, len(self.loss_errors))]
        return largest if largest <= cap else max(each for each in [0.0, *self.loss_errors[:steps]] if each <= cap)

    @cached_property
    def _loss_sizes(self) -> list[float]:
        sizes = ([abs(rank.loss) for rank in step if math.isfinite(rank.loss)] for step in self.precise.steps)
        return _largest_so_far(max(each, default=0.0) for each in sizes)

    def loss_bounds(self, step: int) -> tuple[float, float]:
        """The floor and the cap of the loss's error."""
        size, bounds = self._loss_sizes[min(step, len(self.precise.steps))], self.bounds["loss"]
        rounded = epsilon(self.reference.summaries[0].loss_dtype) * size / 2
        floor = max(bounds.floor * size, rounded, self.bounds["gradients"].floor * self.sensitivity)
        return floor, max(bounds.cap * size, MULTIPLE * floor)


def _largest_so_far(values: Iterable[float]) -> list[float]:
    """By how many of them have been seen."""
    return list(accumulate(values, max, initial=0.0))


def _share(distance: float, scale: float) -> float:
    return distance / scale if scale else (math.inf if distance else 0.0)


def noise_floor_of(reference: PassRecords, role: Role) -> NoiseFloor | str:
    """Or why the run has none."""
    launched, precise = reference.launched, reference.launched.passes[precise_pass(role)]
    if not reference.job.calibrate_up_to:
        return "this run was not calibrated"
    path = reference.folders[0].parent / precise.role / records.CALIBRATION
    if not path.exists() and (launched.launch.ended, launched.launch.code) != ("exited", 0):
        raise Inconclusive(f"the calibration of {reference.name} did not finish: {first_failure(launched).summary}")
    record = launched.read(records.CalibrationRecord, path)
    if record.dtype is None:
        return record.reason
    samples = [[[rank.samples for rank in step] for step in each.steps] for each in (reference, precise)]
    if samples[0] != samples[1]:
        return "the batches were not the same a second time"
    return NoiseFloor(reference, precise, record)
