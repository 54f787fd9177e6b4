"""A variant's training beside the reference's: what differs exactly, and which tolerance applies to the rest."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from statistics import median

import numpy as np

from repro.analysis.calibration import BOUNDS, MULTIPLE, BoundedQuantity, NoiseFloor, coarsest, ratio
from repro.case.invariants import Invariant
from repro.protocol.records import Snapshot, Stage
from repro.results.finding import LIMIT_NAMES, CheckResult, Inconclusive, LimitSource
from repro.results.history import in_execution_order
from repro.results.reader import PassRecords
from repro.results.tensors import MARGIN, FullTensor, epsilon, norm, spacing

_ERROR_PER_DRIFT = 4
_PER_EXPERT = 4
"""A token that goes elsewhere is a larger share of one expert's tokens than of all, so it changes that expert more."""
_PERHAPS_NOISE = 0.05
"""Rounding error alone has been seen to make a gradient of 1% of a typical one. This is that with a margin."""


@dataclass(frozen=True)
class Tolerance:
    """The limit on an error. As text, it is the name of its source, such as "calibrated limit"."""

    rtol: float
    atol: float
    source: LimitSource
    by_tensor: dict[str, float] = field(default_factory=dict)
    """Relative limits that replace `rtol` for the tensors that they name."""

    def rtol_of(self, name: str) -> float:
        """Return the relative limit for one tensor."""
        return self.by_tensor.get(name, self.rtol)

    def __str__(self) -> str:
        return LIMIT_NAMES[self.source]


@dataclass(frozen=True)
class Comparison:
    """Two passes that should have computed the same values."""

    reference: PassRecords
    variant: PassRecords
    calibration: Callable[[], NoiseFloor | str]
    """Returns the noise floor of the cell's reference, or the reason why it has none. Only some checks need it."""
    has_experts: bool = False

    @property
    def sides(self) -> tuple[PassRecords, PassRecords]:
        """The variant and the reference, in that order. Other code calls what they hold `actual` and `expected`."""
        return self.variant, self.reference

    @cached_property
    def noise_floor(self) -> NoiseFloor | None:
        """The calibration, if there is one and both sides have the dtype that it was measured in."""
        calibration = self.calibration()
        is_measured = isinstance(calibration, NoiseFloor) and _round_alike(calibration.reference, *self.sides)
        return calibration if isinstance(calibration, NoiseFloor) and is_measured else None

    @property
    def precision(self) -> str:
        """The key of `BOUNDS` that applies."""
        if self.noise_floor:
            return self.noise_floor.precision
        calibration = self.calibration()
        autocast = None if isinstance(calibration, str) else calibration.record.autocast
        return coarsest(self.reference.compute_dtype, self.variant.compute_dtype, autocast)

    @property
    def routes(self) -> bool:
        """Whether the model makes discrete choices, as an MoE router does, which can amplify rounding without bound."""
        calibration = self.calibration()
        return self.has_experts or (isinstance(calibration, NoiseFloor) and calibration.record.routes)

    @property
    def steps_compared(self) -> int:
        """The number of steps that the histories of both sides, and that of the calibration, cover."""
        steps = min(self.reference.history.steps, self.variant.history.steps)
        return min(steps, self.noise_floor.steps) if self.noise_floor else steps

    @cached_property
    def noise_only(self) -> set[str]:
        """The parameters whose gradient may be only rounding error, so that their updates are too.

        Without a calibration, these are the ones whose first gradient is a small share of a typical one, and stays so.
        """
        if isinstance(calibration := self.calibration(), NoiseFloor):
            return calibration.noise_only
        negligible = _PERHAPS_NOISE * self.typical_first_gradient
        history = self.reference.history
        grown = {name for step in range(2, history.steps + 1) for name in history.gated(step)}
        return {name for name, rms in self._first_gradient_rms.items() if rms < negligible} - grown

    @property
    def typical_first_gradient(self) -> float:
        """The median over the reference's gradients at step 1 of the root mean square of their elements."""
        return median([rms for rms in self._first_gradient_rms.values() if 0 < rms < math.inf] or [0.0])

    @cached_property
    def _first_gradient_rms(self) -> dict[str, float]:
        def rms(gradient: FullTensor) -> float:
            if gradient.sketched:
                return gradient.sketched[0].length / math.sqrt(math.prod(gradient.first.shape))
            return norm(gradient.replicas[0]) / math.sqrt(gradient.first.sample_size or 1)

        return {name: rms(gradient) for name, gradient in self.reference.snapshot("gradients").items()}

    def choice_error(self, step: int) -> float:
        """Return the relative error of a gradient that discrete choices made in another way could explain."""
        error = self.noise_floor.choice_error(step, self._drift_before(step)) if self.noise_floor else 0.0
        return error * _PER_EXPERT if self.routes else error

    def inherited_error(self, step: int) -> float:
        """Return the relative error that a step inherits from the weights before it, as far as rounding explains it.

        The same computation on weights that lie apart gives results that differ by a few times as much.
        """
        ceiling = BOUNDS[self.precision]["gradients"].cap / (1 if self.precision == "float32" else 20)
        return min(_ERROR_PER_DRIFT * self._drift_before(step), max(ceiling, self.choice_error(step)))

    def _drift_before(self, step: int) -> float:
        return self._drifts[min(step - 1, self.steps_compared)]

    @cached_property
    def _drifts(self) -> list[float]:
        steps = range(self.steps_compared + 1)
        return [self.variant.history.drift_from(self.reference.history, step) for step in steps]

    def norm_error(self, step: int) -> float:
        """Return the largest relative error in the gradient norm that either side's CPU has had up to this step."""
        return self._largest_norm_errors[min(step, len(self._largest_norm_errors) - 1)]

    @cached_property
    def _largest_norm_errors(self) -> list[float]:
        by_step = zip(self.variant.steps, self.reference.steps, strict=False)
        errors = (max(rank.norm_error for rank in [*actual, *expected]) for actual, expected in by_step)
        return list(accumulate(errors, max, initial=0.0))

    def gated_error(self, step: int) -> float:
        """Return the relative error that a gradient inherits from a weight near 0 through which it passes.

        Such a weight consists of its updates alone, so that one Adam step in the other direction changes it greatly.
        """
        step = min(step, self.steps_compared)
        if not self.reference.history.gated(step):
            return 0.0
        actual, expected = (side.history.at(step - 1, "update") for side in self.sides)
        names = [name for name in actual.keys() & expected.keys() - self.noise_only if expected[name].norm]
        return max(
            (min(1.0, actual[name].distance(expected[name]) / expected[name].norm) for name in names), default=0.0
        )

    def amplified_error(self, step: int) -> float:
        """Return the largest error that any gradient has had by a step, as far as choices or weights near 0 explain it.

        The weights inherit that error.
        """
        step = min(step, self.steps_compared)
        explained = max(self.choice_error(step), self._largest_gated_errors[step])
        return explained and min(explained, self._largest_gradient_errors[step])

    @cached_property
    def _largest_gated_errors(self) -> list[float]:
        return list(accumulate(map(self.gated_error, range(1, self.steps_compared + 1)), max, initial=0.0))

    @cached_property
    def _largest_gradient_errors(self) -> list[float]:
        def largest(step: int) -> float:
            rows = self.reference.history.at(step, "gradients")
            actual = {name: self.variant.history.row(step, "gradients", name) for name in rows.keys() - self.noise_only}
            return max((ratio(row.distance(rows[name]), rows[name].norm) for name, row in actual.items()), default=0.0)

        return list(accumulate(map(largest, range(1, self.steps_compared + 1)), max, initial=0.0))

    def in_execution_order(self, names: Iterable[str], stage: Stage) -> list[str]:
        """Sort parameter names in the order in which that stage reaches them."""
        calibration = self.calibration()
        if isinstance(calibration, str):
            return in_execution_order(names, stage, [self.reference.history, self.variant.history])
        histories = (side.history for side in (self.reference, self.variant, calibration.precise))
        return in_execution_order(names, stage, histories, calibration.record.order)

    @cached_property
    def shape_problems(self) -> list[str]:
        """A phrase for each full tensor that only one side has, that has another shape, or whose shards do not fit."""
        problems: dict[str, str] = {}
        snapshots: tuple[Snapshot, ...] = ("start", "end")
        for snapshot in snapshots:
            actual, expected = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
            if not actual or not expected:
                raise Inconclusive("the records hold no weights")
            for name in expected | actual:
                if problem := self._shape_problem(actual.get(name), expected.get(name)):
                    problems.setdefault(name, f"{name} {problem}")
        return list(problems.values())

    def _shape_problem(self, actual: FullTensor | None, expected: FullTensor | None) -> str | None:
        if actual is None or expected is None:
            return f"exists only in {(self.reference if actual is None else self.variant).name}"
        if actual.first.shape != expected.first.shape:
            return f"is {actual.first.shape}, and {expected.first.shape} in {self.reference.name}"
        return actual.defect or (expected.defect and f"{expected.defect} in {self.reference.name}")

    @property
    def is_sampled(self) -> bool:
        """Whether the snapshots hold only a sample of the elements of some tensor."""
        return any(tensor.first.is_sampled for tensor in self.reference.snapshot("end").values())

    @property
    def sampling_note(self) -> str:
        """The end of a violation's summary that says what was compared, or nothing if every element was."""
        if any(tensor.sketched for tensor in self.reference.snapshot("end").values()):
            return "; from samples and sketches"
        return "; from a sample of the elements" if self.is_sampled else ""

    def require_same_shapes(self) -> None:
        """Raise `Inconclusive` unless both sides have the same full tensors."""
        if self.shape_problems:
            raise Inconclusive(f"the tensors cannot be compared: {self.shape_problems[0]}")

    def require_same_steps(self) -> None:
        """Raise `Inconclusive` unless both sides trained for the same number of steps."""
        steps, wanted = self.variant.job.training.steps, self.reference.job.training.steps
        if steps != wanted:
            raise Inconclusive(f"{self.variant.name} trained for {steps} steps and {self.reference.name} for {wanted}")

    def unequal_tensors(self, snapshot: Snapshot) -> list[str]:
        """Return the names of the tensors in a snapshot that both sides have, and that are not `equal`."""
        actual, expected = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
        return [name for name in expected if name in actual and not equal(actual[name], expected[name])]

    @cached_property
    def first_step_with_other_data(self) -> int | None:
        """The first step whose global batch differs between the sides, whichever ranks the samples went to."""
        for steps in zip(self.variant.steps, self.reference.steps, strict=False):
            actual, expected = (sorted(sample for rank in step for sample in rank.samples) for step in steps)
            if actual and expected and actual != expected:  # Of a script, the inputs may not have been seen.
                return steps[0][0].step
        return None

    @cached_property
    def began_alike(self) -> bool:
        """Whether the sides had the same tensors, initial weights and batches, so that training made any difference."""
        return not (self.shape_problems or self.unequal_tensors("start") or self.first_step_with_other_data)

    def tolerance(self, quantity: BoundedQuantity, invariant: Invariant | None = None) -> Tolerance:
        """Return the tolerance that the invariant states, or else the default one.

        If there is a calibration, the source says so. The caller then derives its limits from `noise_floor`.
        """
        if invariant and invariant.states_tolerance:
            return Tolerance(invariant.rtol or 0.0, invariant.atol or 0.0, "case")
        source: LimitSource = "calibration" if self.noise_floor else "default"
        return Tolerance(BOUNDS[self.precision][quantity].default, 0.0, source)

    @property
    def can_be_finer(self) -> bool:
        """Whether the sides began alike in one dtype and computed in 16 bits, so that float32 can compare them too."""
        has_16_bits = any(side.compute_dtype in ("bfloat16", "float16") for side in self.sides)
        can_convert = self.reference.dtype == self.variant.dtype and not self.reference.job.observes_script
        return self.began_alike and can_convert and has_16_bits

    @property
    def draws_differ(self) -> bool:
        """Whether the model draws random numbers, and another kernel, compiler or dtype may have drawn other ones."""
        both_eager = all(side.job.compiler.kind == "eager" for side in self.sides)
        splits_alike = self.reference.job.sharding.tp_size == self.variant.job.sharding.tp_size
        draws_alike = both_eager and splits_alike and _round_alike(*self.sides)
        took_as_many = self.reference.draw_checksum == self.variant.draw_checksum
        judged = self.sides if self.reference.job.observes_script else [self.reference]
        draws = any(summary.draws_random for side in judged for summary in side.summaries)
        return draws and not (draws_alike and took_as_many)

    def unless_limit_is_unproven(self, result: CheckResult, quantity: BoundedQuantity) -> CheckResult:
        """Return the result, but make a violation inconclusive if healthy runs are not known to stay under its limit.

        A limit that the case states is always trusted. So is any limit if a value is not finite, or if the runs did
        not begin alike.
        """
        is_certain = result.limit_from == "case" or (result.code or "").startswith("nonfinite")
        if result.result != "violated" or is_certain or not self.began_alike:
            return result
        if self.draws_differ:
            reason = "the model draws random numbers, which another kernel, compiler or dtype need not draw alike"
            return replace(too_coarse(result, reason), is_too_coarse=False)
        noise_floor = self.noise_floor if result.limit_from == "calibration" else None
        if self.routes and not (noise_floor and (noise_floor.counted_routes or self.precision == "float32")):
            return too_coarse(result, "rounding alone can send a token to another expert")
        wide_limit = self._wide_margin(quantity) * (result.limit or math.inf)
        if noise_floor is None and result.value is not None and result.value <= wide_limit:
            return too_coarse(result, "the noise was not measured, and the error is not far over the default limit")
        return result

    def _wide_margin(self, quantity: BoundedQuantity) -> float:
        """Return how many times the default limit an error must be, to be a violation without a calibration.

        The error must be several times the cap. A model that may make discrete choices gets the widest cap of all.
        """
        job = self.reference.job
        dtype = self.precision if job.model.family.has_measured_tolerances else "bfloat16"
        cap = BOUNDS[coarsest(dtype, tf32=job.uses_tf32)][quantity].cap
        return MULTIPLE * cap / BOUNDS[self.precision][quantity].default


def _round_alike(*passes: PassRecords) -> bool:
    """Return whether the passes store their weights in one dtype, and compute in the same ones."""
    mixes = [(side, side.job.mixed_precision) for side in passes]
    return (
        len({(side.dtype, side.compute_dtype, mix.param_dtype or side.dtype, mix.autocast) for side, mix in mixes}) == 1
    )


def too_coarse(result: CheckResult, reason: str = "the reference's own noise could explain that") -> CheckResult:
    """Return an inconclusive result for a difference that is too large to pass, and too small to be a violation."""
    summary = f"{result.summary}; but {reason}: state rtol to decide"
    return replace(result, result="inconclusive", summary=summary, is_too_coarse=True)


def equal(actual: FullTensor, expected: FullTensor) -> bool:
    """Return whether every replica of both tensors has the same values.

    If the two differ in dtype, values that differ only by the rounding of the less precise one count as the same.
    """
    if actual.first.shape != expected.first.shape:
        return False
    wanted, dtypes = expected.replicas[0], {actual.first.dtype, expected.first.dtype}
    if actual.sketched and expected.sketched:
        first, others = expected.sketched[0], [*actual.sketched, *expected.sketched[1:]]
        if len(dtypes) == 1:
            return all(other.totals.checksum == first.totals.checksum for other in others)
        if not all(other.distance(first) <= MARGIN * epsilon(*dtypes) * first.length for other in others):
            return False
    if actual.first.stride != expected.first.stride:
        raise Inconclusive(f"the records hold different samples of {actual.first.name}")
    slack = spacing(wanted, *dtypes) if len(dtypes) > 1 else 0.0
    with np.errstate(invalid="ignore"):  # An attention mask holds infinities, whose difference is NaN.
        replicas = [*actual.replicas, *expected.replicas[1:]]
        return all(np.all((replica == wanted) | (np.abs(replica - wanted) <= slack)) for replica in replicas)
