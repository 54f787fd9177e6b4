"""How much error rounding explains: fixed bounds by dtype, and the reference's own error where it was measured.

To calibrate a run, the worker repeats the reference's training as a plain model in a higher precision, which is called
the precise run here. The distance between the two is the reference's rounding error, and a variant may differ from the
reference by a multiple of that. docs/tolerances.md has the measurements behind the constants.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from statistics import fmean, median
from typing import Literal

from repro.protocol import records
from repro.protocol.job import precise_pass
from repro.protocol.records import REACHES
from repro.results.failures import first_failure
from repro.results.finding import Inconclusive
from repro.results.reader import LaunchRecords, PassRecords
from repro.results.run_spec import PERTURBED
from repro.results.script_records import ScriptRecords
from repro.results.tensors import epsilon, norm

BoundedQuantity = Literal["loss", "gradients", "weights"]
"""What is compared within a tolerance."""

MULTIPLE = 4
"""A variant may differ from the reference by this many times the reference's own error."""
_FEW_ELEMENTS = 32
"""In a tensor with fewer elements than this, both the error and the L2 norm may be small by chance."""
LARGEST_PASS: dict[BoundedQuantity, float] = {"loss": 0.01, "gradients": 0.1, "weights": 0.25}
"""A relative error above this never passes, however noisy the reference is. Under the limit, it is undecided."""
_REACH_PER_OUTPUT_ERROR, _REACH_PER_DRIFT = 2, 4
"""How far an activation may have moved, for a given relative error of the modules' outputs or of the weights."""
_SAME_START = 1e-6
"""Two sketches of the same initial weights, one with a perturbation added and taken away, differ by less than this."""
_NEGLIGIBLE = 0.01
"""A gradient whose elements are below this share of a typical gradient's may consist of rounding error alone."""


@dataclass(frozen=True)
class Bounds:
    """The bounds on the relative error of one quantity in one dtype."""

    floor: float
    """The least that the reference's error is taken to be, because the measured error may be small by luck."""
    cap: float
    """The largest error that rounding explains in a model without discrete choices, before training amplifies it."""
    default: float
    """The limit for a run without a calibration."""


BOUNDS: dict[str, dict[BoundedQuantity, Bounds]] = {
    "bfloat16": {
        "gradients": Bounds(2**-8, 0.2, 0.05),
        "loss": Bounds(1e-4, 0.02, 2e-3),
        "weights": Bounds(0.02, 0.2, 0.1),
    },
    "float16": {
        "gradients": Bounds(2**-10, 0.05, 0.02),
        "loss": Bounds(3e-5, 5e-3, 1e-3),
        "weights": Bounds(0.01, 0.2, 0.1),
    },
    "float32": {
        "gradients": Bounds(2e-6, 1e-3, 1e-4),
        "loss": Bounds(5e-7, 1e-4, 1e-5),
        "weights": Bounds(1e-4, 0.01, 1e-3),
    },
}
"""The bounds by dtype, from the least precise to the most."""


def coarsest(*dtypes: str | None, tf32: bool = False) -> str:
    """Return the key of `BOUNDS` for the least precise of the dtypes.

    With `tf32`, float32 counts as float16, because a GPU multiplies it with as many significant bits as that has.
    """
    dtype = next((dtype for dtype in BOUNDS if dtype in dtypes), "float32")
    return "float16" if dtype == "float32" and tf32 else dtype


def ratio(distance: float, scale: float) -> float:
    """Return `distance / scale`. With a scale of 0, return 0 for no distance and infinity for any other."""
    return distance / scale if scale else (math.inf if distance else 0.0)


@dataclass(frozen=True)
class RoundingError:
    """The reference's error in one tensor at one step."""

    scale: float
    """The L2 norm that the two errors are relative to."""
    measured: float
    """The relative distance between the reference and the precise run."""
    assumed: float
    """The error that limits rest on: the largest of this tensor's so far, the median tensor's and the floor."""


class NoiseFloor:
    """The reference's rounding error for each tensor and step, measured against the precise run.

    `steps` is the number of steps for which both runs have a history.
    """

    def __init__(self, reference: PassRecords, precise: PassRecords, record: records.CalibrationRecord) -> None:
        self.reference, self.precise, self.record = reference, precise, record
        self.precision = coarsest(reference.compute_dtype, record.autocast, tf32=reference.job.uses_tf32)
        self.bounds = BOUNDS[self.precision]
        self.steps = min(reference.history.steps, precise.history.steps)
        self._close_choices = {REACHES[key]: _running_max(record.kinks[key]) for key in REACHES if key in record.kinks}
        self._errors: dict[records.Stage, list[dict[str, RoundingError]]] = {}

    def choice_error(self, step: int, drift: float = 0.0) -> float:
        """Return a gradient's relative error if every discrete choice that was close by this step had been reversed.

        A choice is close if the reference's own error could reverse it. Once there has been one, healthy runs may
        part ways, and from then on `drift`, the relative distance between two runs' weights, counts as well.
        """
        if not any(shares[-1] for shares in self._close_choices.values()):
            return 0.0
        reach = self._own_reaches[min(step, self.steps)]
        if drift and self.choice_error(step - 1):
            reach = max(reach, _REACH_PER_DRIFT * drift)
        wide_enough = [counted for counted in self._close_choices if counted >= reach] or [max(self._close_choices)]
        return math.sqrt(self._close_choices[min(wide_enough)][: step + 1][-1])

    @cached_property
    def _own_reaches(self) -> list[float]:
        """How far the reference's own error may have moved an activation, for each step from step 0."""
        reaches = [REACHES[self.precision]]
        for step in range(1, self.steps + 1):
            outputs = [error.measured for error in self.errors("forward", step).values() if error.measured < math.inf]
            drift = self.reference.history.drift_from(self.precise.history, step - 1)
            reaches.append(max(reaches[-1], _REACH_PER_OUTPUT_ERROR * median(outputs or [0]), _REACH_PER_DRIFT * drift))
        return reaches

    @property
    def counted_routes(self) -> bool:
        """Whether a router's close choices were counted. Older records have only those of ReLUs, by dtype."""
        return len(self._close_choices) > len(BOUNDS)

    def cap(self, quantity: Literal["gradients", "weights"], step: int) -> float:
        """Return the largest relative error of the reference that rounding and close choices explain at a step."""
        return max(self.bounds[quantity].cap, MULTIPLE * self.choice_error(step))

    def errors(self, stage: records.Stage, step: int) -> dict[str, RoundingError]:
        """Return the error of each tensor at one stage of a step, or nothing if the history ends before it."""
        if stage not in self._errors:
            self._errors[stage] = self._errors_by_step(stage)
        return self._errors[stage][step - 1] if step <= self.steps else {}

    def _errors_by_step(self, stage: records.Stage) -> list[dict[str, RoundingError]]:
        quantity: Literal["gradients", "weights"] = "weights" if stage == "update" else "gradients"
        by_step = []
        scales: dict[str, float] = {}
        largest: dict[str, float] = {}
        for step in range(1, self.steps + 1):
            measured = {}
            for name, scale in self._scales(stage, step).items():
                scales[name] = max(scale, scales.get(name, 0.0))
                row, exact = (side.history.row(step, stage, name) for side in (self.reference, self.precise))
                measured[name] = ratio(row.distance(exact), scales[name])
                largest[name] = max(measured[name], largest.get(name, 0.0))
            floor = max(self.bounds[quantity].floor, median(largest.values() or [0.0]))
            assumed = {name: max(largest[name], floor) for name in measured}
            by_step.append({name: RoundingError(scales[name], measured[name], assumed[name]) for name in measured})
        return by_step

    def _scales(self, stage: records.Stage, step: int) -> dict[str, float]:
        """Return the L2 norm that each tensor's error is relative to. For a weight, it is that of its update so far.

        A gradient that has few elements, or is only rounding error, is measured against the size of the others.
        """
        history = self.precise.history
        rows = {name: row for name, row in history.at(step, stage).items() if row.finite}
        if stage == "forward" and self.reference.job.sharding.tp_size > 1:
            rows = {name: rows[name] for name in self.reference.history.outputs_like(history, step) if name in rows}
        scales = {name: history.size(step, stage, name) for name in rows}
        if stage != "gradients":
            return scales
        typical, total_norm = history.typical_element(step, stage), math.hypot(*scales.values())
        for name, row in rows.items():
            if name in self.noise_only or row.entry.elements < _FEW_ELEMENTS or not scales[name]:
                scales[name] = max(scales[name], typical * math.sqrt(row.entry.elements))
            if row.entry.elements < _FEW_ELEMENTS:
                scales[name] = max(scales[name], total_norm / 10)
        return scales

    @cached_property
    def noise_only(self) -> set[str]:
        """The parameters whose true gradient is next to nothing, such as a bias before a norm."""
        names, nonzero, cap = set(), set(), self.bounds["gradients"].cap
        for step in range(1, self.steps + 1):
            negligible = _NEGLIGIBLE * self.precise.history.typical_element(step, "gradients")
            for name, exact in self.precise.history.at(step, "gradients").items():
                row = self.reference.history.row(step, "gradients", name)
                is_small = max(exact.norm, row.norm * _NEGLIGIBLE) < negligible * math.sqrt(exact.entry.elements)
                if is_small and row.distance(exact) > cap / MULTIPLE * exact.norm:
                    names.add(name)
                elif exact.norm:
                    nonzero.add(name)
        # Where the reference happens to get exactly 0 every time, another kernel may still leave rounding error.
        return names | self.precise.history.at(1, "gradients").keys() - nonzero

    @cached_property
    def loss_sensitivity(self) -> float:
        """The change in the loss per unit of random relative error in every weight, to first order."""
        start, gradients = self.precise.snapshot("start"), self.precise.snapshot("gradients")
        by_tensor = [
            norm(start[name].replicas[0] * gradient.replicas[0]) * math.sqrt(gradient.first.stride)
            for name, gradient in gradients.items()
            if name in start and gradient.finite()
        ]
        return math.hypot(*by_tensor)

    @cached_property
    def loss_errors(self) -> list[float]:
        """The absolute error of the reference's loss at each step, which is infinite if a loss is not finite."""
        losses = zip(self.reference.losses, self.precise.losses, strict=True)
        return [abs(loss - exact) if math.isfinite(loss - exact) else math.inf for loss, exact in losses]

    @cached_property
    def _loss_errors_so_far(self) -> list[float]:
        return _running_max(error if error < math.inf else 0.0 for error in self.loss_errors)

    def largest_loss_error(self, steps: int) -> float:
        """Return the largest finite error of the loss in the first `steps` steps."""
        return self._loss_errors_so_far[min(steps, len(self.loss_errors))]

    @cached_property
    def _largest_losses_so_far(self) -> list[float]:
        by_step = ([abs(rank.loss) for rank in step if math.isfinite(rank.loss)] for step in self.precise.steps)
        return _running_max(max(losses, default=0.0) for losses in by_step)

    def loss_bounds(self, step: int) -> tuple[float, float]:
        """Return the floor and the cap of the loss's absolute error at a step."""
        size, bounds = self._largest_losses_so_far[min(step, len(self.precise.steps))], self.bounds["loss"]
        rounding_of_loss = epsilon(self.reference.summaries[0].loss_dtype) * size / 2
        floor = max(bounds.floor * size, rounding_of_loss, self.bounds["gradients"].floor * self.loss_sensitivity)
        return floor, max(bounds.cap * size, MULTIPLE * floor)


def _running_max(values: Iterable[float]) -> list[float]:
    """Return a list whose element `n` is the largest of the first `n` values, beginning with 0."""
    return list(accumulate(values, max, initial=0.0))


def read_noise_floor(reference: PassRecords) -> NoiseFloor | str:
    """Return the calibration of one pass of the reference, or the reason why it is unavailable."""
    launch, precise = reference.parent, reference.parent.passes[precise_pass(reference.role)]
    if not reference.job.calibrate_up_to:
        return "this run was not calibrated"
    if isinstance(reference, ScriptRecords):
        return _noise_floor_of_script(reference)
    path = reference.folders[0].parent / precise.role / records.CALIBRATION
    if not path.exists() and not launch.exited_cleanly:
        raise Inconclusive(f"the calibration of {reference.name} did not finish: {first_failure(launch).summary}")
    record = launch.read(records.CalibrationRecord, path)
    if record.dtype is None:
        return record.reason
    return _unless_repetition_differs(reference, precise, record)


def _noise_floor_of_script(reference: ScriptRecords) -> NoiseFloor | str:
    """Return the noise floor of a script, whose run from a perturbed start takes the place of the precise run."""
    name = f"{reference.name} from a perturbed start"
    perturbed = ScriptRecords(LaunchRecords(name, reference.parent.folder.with_name(PERTURBED)))
    if not perturbed.finished:
        return f"{name} did not finish: {first_failure(perturbed.parent).summary}"
    if not reference.has_loss:
        return "no loss was seen"
    first, again = (side.history.at(0, "update") for side in (reference, perturbed))
    if first.keys() != again.keys() or any(
        row.distance(again[key]) > _SAME_START * row.norm for key, row in first.items()
    ):
        return "the initial weights were not the same a second time"
    by_rank = [rank.kinks for rank in perturbed.observed]
    kinks = {key: list(map(fmean, zip(*(kinks[key] for kinks in by_rank), strict=False))) for key in by_rank[0]}
    routes = any(rank.routes for rank in perturbed.observed)
    return _unless_repetition_differs(reference, perturbed, records.CalibrationRecord(None, routes=routes, kinks=kinks))


def _unless_repetition_differs(
    reference: PassRecords, precise: PassRecords, record: records.CalibrationRecord
) -> NoiseFloor | str:
    batches = [[[rank.samples for rank in step] for step in side.steps] for side in (reference, precise)]
    if batches[0] != batches[1]:
        return "the batches were not the same a second time"
    if reference.draw_checksum != precise.draw_checksum:
        return "the model drew other random numbers a second time, without its compiler or in another precision"
    return NoiseFloor(reference, precise, record)
