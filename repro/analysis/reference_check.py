"""Whether the reference itself stays as near to the run in a higher precision as rounding explains."""

import math
from dataclasses import dataclass, replace

from repro.analysis.calibration import NoiseFloor
from repro.analysis.comparison import Comparison
from repro.analysis.messages import of_gradients
from repro.analysis.relative_error import figure
from repro.analysis.step_diff import TensorDiff
from repro.case.invariants import CheckName
from repro.checks.weights import own_errors
from repro.results.finding import CauseKind, CheckResult

_SUDDEN = 10
"""Rounding error that training amplifies grows by less than this factor in a step."""


@dataclass(frozen=True)
class ReferenceMismatch:
    """The first error of the reference that is past the cap."""

    check: CheckName
    step: int
    answer: CheckResult
    """Violated; or inconclusive, where a healthy run could have strayed as far."""


def flaw_of(yardstick: NoiseFloor, routes: bool) -> ReferenceMismatch | None:
    for step in range(1, yardstick.reference.job.training.steps + 1):
        if not math.isfinite(yardstick.precise.losses[step - 1]):
            return None  # It diverges in any precision, which is for `finite` to say.
        if flaw := _in_loss(yardstick, step) or _in_gradients(yardstick, step):
            break
    else:
        flaw = _in_weights(yardstick)
    unmeasured = (routes and yardstick.precision != "float32") or yardstick.reference.job.device != "cpu"
    return replace(flaw, answer=replace(flaw.answer, result="inconclusive")) if flaw and unmeasured else flaw


def other_function(yardstick: NoiseFloor, flaw: ReferenceMismatch) -> str | None:
    """Why the flaw may be none of the reference's, but a sign that the two runs compute different things."""
    job, record = yardstick.reference.job, yardstick.record
    if job.model.kind != "workload" or flaw.answer.result != "violated":
        return None
    if record.keeps_state and job.sharding.kind.endswith("ddp") and flaw.step * job.training.accumulation > 1:
        return "DDP copies buffers between ranks, and a plain run does not"
    plain = (job.sharding.kind, job.compiler.kind) == ("none", "eager") and job.optimizer.implementation in (
        None,
        "loop",
    )
    if flaw.step == 1 and flaw.check == "loss" and record.plain_loss is not None:
        plain |= 2 * abs(record.plain_loss - yardstick.precise.losses[0]) > yardstick.loss_errors[0]
    elif flaw.step == 1 and flaw.check == "gradients":
        errors, cap = yardstick.errors("gradients", 1), yardstick.cap("gradients", 1)
        past = {name: each.own * each.scale for name, each in errors.items() if each.own > cap}
        plain |= all(2 * record.plain_errors.get(name, 0.0) > distance for name, distance in past.items())
    return "the model computes something else in a higher precision" if plain else None


def _flaw(
    check: CheckName, step: int, text: str, error: float, cap: float, sudden: bool, tensor: str | None
) -> ReferenceMismatch:
    kinds: dict[str, CauseKind] = {"loss": "forward", "gradients": "gradients", "weights": "update"}
    value = error if math.isfinite(error) else None
    summary = text + (f" (error {figure(value)}, cap {cap:.2g})" if value else "")
    answer = CheckResult(
        "violated" if sudden else "inconclusive", summary, value, cap, "default", step, tensor, kinds[check]
    )
    return ReferenceMismatch(check, step, answer)


def _calm_before(yardstick: NoiseFloor, step: int) -> float:
    """The largest error of any gradient before `step`, as a share of the cap; infinite where that is not known."""
    if step - 1 > yardstick.steps:
        return math.inf
    errors = (each.own for earlier in range(1, step) for each in yardstick.errors("gradients", earlier).values())
    return max(errors, default=0.0) / yardstick.bounds["gradients"].cap


def _in_loss(yardstick: NoiseFloor, step: int) -> ReferenceMismatch | None:
    error, (_, cap) = yardstick.loss_errors[step - 1], yardstick.loss_bounds(step)
    if error <= cap:
        return None
    ours, exact = yardstick.reference.losses[step - 1], yardstick.precise.losses[step - 1]
    text = f"at step {step} it is {ours:.6g}, and {exact:.6g} in {yardstick.precise.name}"
    before = max(_calm_before(yardstick, step), max(yardstick.loss_errors[: step - 1], default=0.0) / cap if cap else 0)
    return _flaw("loss", step, text, error, cap, error > _SUDDEN * before * cap, None)


def _in_gradients(yardstick: NoiseFloor, step: int) -> ReferenceMismatch | None:
    errors, cap = yardstick.errors("gradients", step), yardstick.cap("gradients", step)
    if all(each.own <= cap for each in errors.values()):
        return None
    pair = Comparison(yardstick.precise, yardstick.reference, calibration=lambda: yardstick)
    compared = []
    for name in pair.in_order(errors, "gradients"):
        ours, exact = (side.history.row(step, "gradients", name) for side in (pair.variant, pair.reference))
        compared.append(TensorDiff(name, step, ours, exact, errors[name].own, cap, errors[name].scale))
    first, largest = next(each for each in compared if each.departs), max(each.error for each in compared)
    sudden = largest > _SUDDEN * _calm_before(yardstick, step) * yardstick.bounds["gradients"].cap
    return _flaw(
        "gradients", step, f"at step {step}, {of_gradients(compared, pair)}", first.error, cap, sudden, first.name
    )


def _in_weights(yardstick: NoiseFloor) -> ReferenceMismatch | None:
    steps, errors = yardstick.reference.job.training.steps, own_errors(yardstick)
    name, cap = max(errors, key=lambda name: errors[name], default=None), yardstick.cap("weights", steps)
    if name is None or errors[name] <= cap:
        return None
    sudden = errors[name] / cap > _SUDDEN * _calm_before(yardstick, steps + 1)
    return _flaw(
        "weights", steps, f"{name} ends apart from that of {yardstick.precise.name}", errors[name], cap, sudden, name
    )


def in_view_of(flaw: ReferenceMismatch | None, answer: CheckResult, reference: str) -> CheckResult:
    """`answer` is a comparison with the reference."""
    if flaw is None or answer.limit_from == "case" or answer.result == "inconclusive":
        return answer
    if flaw.answer.result == "violated":
        return CheckResult("inconclusive", f"the reference, {reference}, is itself wrong: {flaw.answer.summary}")
    if answer.result == "held" or answer.value is None or (answer.step or math.inf) < flaw.step:
        return answer
    strays = f"rounding alone may explain it, since {reference} strays too: {flaw.answer.summary}"
    return replace(answer, result="inconclusive", summary=f"{answer.summary}; but {strays}")
