"""Checks the reference itself against the precise run, which is its repetition in a higher precision.

Calibrated limits are multiples of the reference's error. A reference that has a bug of its own would widen them, and
would make a correct variant look wrong. So the reference is reported if its error jumps over a cap.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from repro.analysis.calibration import NoiseFloor, read_noise_floor
from repro.analysis.comparison import Comparison
from repro.analysis.step_diff import TensorDiff, describe_gradients, format_error
from repro.analysis.tensor_error import reference_weight_errors
from repro.registry.checks import GRADIENTS, LOSS, WEIGHTS, WRONG_REFERENCE, CauseKind, CheckSpec
from repro.results.finding import CheckResult, FindingRole
from repro.results.variant_records import VariantRecords

_SUDDEN_GROWTH = 10
"""When training amplifies rounding error, the error grows by less than this factor in one step."""
_CHECK_OF_STAGE: dict[CauseKind, CheckSpec] = {"forward": LOSS, "gradients": GRADIENTS, "update": WEIGHTS}


@dataclass(frozen=True)
class ReferenceMismatch:
    """The reference's first error that is over the cap, which only counts if it came suddenly."""

    stage: CauseKind
    step: int
    tensor: str | None
    text: str
    error: float
    cap: float
    is_violation: bool
    """The error is too sudden for rounding. Otherwise a healthy run could have drifted as far."""

    @property
    def check(self) -> CheckSpec:
        """The check under which the mismatch is reported."""
        return _CHECK_OF_STAGE[self.stage]

    @property
    def result(self) -> CheckResult:
        """The mismatch as a violation by the reference."""
        value = self.error if math.isfinite(self.error) else None
        summary = f"{self.text} (error {format_error(value)}, cap {self.cap:.2g})" if value else self.text
        details = (self.step, self.tensor, WRONG_REFERENCE, self.stage)
        return CheckResult("violated", summary, value, self.cap, "default", *details)


class ReferenceCalibration:
    """The calibration of one pass of a cell's reference, which all comparisons with that pass share."""

    def __init__(self, reference: VariantRecords, role: FindingRole) -> None:
        self._reference, self._role = reference, role

    @cached_property
    def _checked(self) -> tuple[NoiseFloor | str, ReferenceMismatch | None]:
        noise_floor = read_noise_floor(self._reference.training(self._role))
        # A script is only compared with itself, which cannot show that it is wrong.
        if isinstance(noise_floor, str) or noise_floor.reference.job.observes_script:
            return noise_floor, None
        mismatch = _first_mismatch(noise_floor, self._reference.ref.has_experts or noise_floor.record.routes)
        if mismatch is None or not mismatch.is_violation:
            return noise_floor, None
        if (reason := _why_runs_are_not_comparable(noise_floor, mismatch)) is None:
            return noise_floor, mismatch
        # In 16 bits, an error that the plain model has too may well be rounding, and then it is the noise to go by.
        return reason if noise_floor.precision == "float32" else noise_floor, None

    def noise_floor(self) -> NoiseFloor | str:
        """Return the reference's noise floor, or the reason why it is unavailable."""
        return self._checked[0]

    def mismatch(self) -> ReferenceMismatch | None:
        """Return the error that shows the reference to be wrong, or None if there is none or no calibration."""
        return self._checked[1]

    def unless_reference_is_wrong(self, result: CheckResult) -> CheckResult:
        """Return the result of a comparison with the reference, or an inconclusive one if that is itself wrong."""
        if (mismatch := self.mismatch()) is None:
            return result
        summary = f"the reference, {self._reference.name}, is itself wrong: {mismatch.result.summary}"
        return CheckResult("inconclusive", summary)


def _first_mismatch(noise_floor: NoiseFloor, routes: bool) -> ReferenceMismatch | None:
    """Return the first loss or gradient over its cap, or else the worst final weight that is."""
    for step in range(1, noise_floor.reference.job.training.steps + 1):
        if not math.isfinite(noise_floor.precise.losses[step - 1]):
            return None  # The training diverges in any precision, which is for `finite` to report.
        if mismatch := _in_loss(noise_floor, step) or _in_gradients(noise_floor, step):
            break
    else:
        mismatch = _in_weights(noise_floor)
    # The caps were measured on CPU ranks, and say nothing of a 16-bit model that makes discrete choices.
    cap_is_unproven = (routes and noise_floor.precision != "float32") or noise_floor.reference.job.device != "cpu"
    return replace(mismatch, is_violation=False) if mismatch and cap_is_unproven else mismatch


def _why_runs_are_not_comparable(noise_floor: NoiseFloor, mismatch: ReferenceMismatch) -> str | None:
    """Return why a mismatch may only show that a user's model computes something else in the precise run, if it may.

    That is so if no wrapper, compiler or fused optimizer is there to blame, or if the plain model in its own dtype
    already has more than half of the error at step 1.
    """
    job, record = noise_floor.reference.job, noise_floor.record
    if not job.model.family.has_any_modules:
        return None
    if record.keeps_state and job.sharding.kind.endswith("ddp") and mismatch.step * job.training.accumulation > 1:
        return "DDP copies buffers between ranks, and a plain run does not"
    is_unwrapped = job.sharding.kind == "none" and job.compiler.kind == "eager"
    lies_in_model = is_unwrapped and job.optimizer.implementation in (None, "loop")
    if mismatch.step == 1 and mismatch.stage == "forward" and record.plain_loss is not None:
        lies_in_model |= 2 * abs(record.plain_loss - noise_floor.precise.losses[0]) > noise_floor.loss_errors[0]
    elif mismatch.step == 1 and mismatch.stage == "gradients":
        errors, cap = noise_floor.errors("gradients", 1), mismatch.cap
        distances = {name: error.measured * error.scale for name, error in errors.items() if error.measured > cap}
        lies_in_model |= all(2 * record.plain_errors.get(name, 0.0) > distance for name, distance in distances.items())
    return "the model computes something else in a higher precision" if lies_in_model else None


def _share_of_cap_before(noise_floor: NoiseFloor, step: int) -> float:
    """Return the largest error of any gradient before a step as a share of the cap, or infinity if it is unknown."""
    if step - 1 > noise_floor.steps:
        return math.inf
    errors = (error for earlier in range(1, step) for error in noise_floor.errors("gradients", earlier).values())
    return max((error.measured for error in errors), default=0.0) / noise_floor.bounds["gradients"].cap


def _in_loss(noise_floor: NoiseFloor, step: int) -> ReferenceMismatch | None:
    """Return the mismatch of the loss at one step, if it is over the cap."""
    error, (_, cap) = noise_floor.loss_errors[step - 1], noise_floor.loss_bounds(step)
    if error <= cap:
        return None
    loss, exact = noise_floor.reference.losses[step - 1], noise_floor.precise.losses[step - 1]
    text = f"at step {step} it is {loss:.6g}, and {exact:.6g} in {noise_floor.precise.name}"
    earlier_share = max(noise_floor.loss_errors[: step - 1], default=0.0) / cap if cap else 0
    is_sudden = error > _SUDDEN_GROWTH * max(_share_of_cap_before(noise_floor, step), earlier_share) * cap
    return ReferenceMismatch("forward", step, None, text, error, cap, is_sudden)


def _in_gradients(noise_floor: NoiseFloor, step: int) -> ReferenceMismatch | None:
    """Return the mismatch of the first gradient of one step that is over the cap, if any is."""
    errors, cap = noise_floor.errors("gradients", step), noise_floor.cap("gradients", step)
    if all(error.measured <= cap for error in errors.values()):
        return None
    comparison = Comparison(noise_floor.precise, noise_floor.reference, lambda: noise_floor)
    diffs = []
    for name in comparison.in_execution_order(errors, "gradients"):
        actual, exact = (side.history.row(step, "gradients", name) for side in comparison.sides)
        diffs.append(TensorDiff(name, step, actual, exact, errors[name].measured, cap, errors[name].scale))
    first, largest = next(diff for diff in diffs if diff.exceeds_limit), max(diff.error for diff in diffs)
    is_sudden = largest > _SUDDEN_GROWTH * _share_of_cap_before(noise_floor, step) * noise_floor.bounds["gradients"].cap
    is_sudden &= first.name not in noise_floor.precise.history.gated(step)
    text = f"at step {step}, {describe_gradients(diffs, comparison)[1]}"
    return ReferenceMismatch("gradients", step, first.name, text, first.error, cap, is_sudden)


def _in_weights(noise_floor: NoiseFloor) -> ReferenceMismatch | None:
    """Return the mismatch of the final weight with the largest error, if that is over the cap."""
    steps, errors = noise_floor.reference.job.training.steps, reference_weight_errors(noise_floor)
    name, cap = max(errors, key=lambda name: errors[name], default=None), noise_floor.cap("weights", steps)
    if name is None or errors[name] <= cap:
        return None
    is_sudden = errors[name] / cap > _SUDDEN_GROWTH * _share_of_cap_before(noise_floor, steps + 1)
    text = f"{name} ends apart from that of {noise_floor.precise.name}"
    return ReferenceMismatch("update", steps, name, text, errors[name], cap, is_sudden)
