"""The first divergence: the earliest step, and in it the first module or tensor, at which a variant departs."""

import math
from contextlib import suppress
from dataclasses import dataclass

from repro.analysis.comparison import Comparison
from repro.analysis.messages import common_factor, of_gradients, of_one, on_ranks, times
from repro.analysis.relative_error import figure
from repro.analysis.step_diff import TensorDiff, compare_step
from repro.analysis.tolerance import tolerance
from repro.case.invariants import Invariant
from repro.checks.loss import compare_losses
from repro.results.finding import CauseKind, Inconclusive
from repro.results.tensors import Values


@dataclass(frozen=True)
class Divergence:
    kind: CauseKind
    step: int
    tensor: str | None
    text: str
    error: float | None
    limit: float | None

    def __str__(self) -> str:
        return f"at step {self.step}, in the {'backward' if self.kind == 'gradients' else self.kind}: {self.text}"


def first_divergence(pair: Comparison, by_final_weights: str | None = None) -> Divergence | None:
    """`by_final_weights` names a tensor that is known to end wrong, to be followed back if nothing else departs."""
    loss = None
    with suppress(Inconclusive):
        loss = compare_losses(pair, tolerance(pair, Invariant(check="loss")), len(pair.variant.losses))
    for step in range(1, pair.steps_compared + 1):
        gradients = compare_step(pair, step, "gradients")
        first, in_loss = _first(gradients), loss is not None and loss.step == step
        if (first or in_loss) and (weight := _in_most_updates(pair, before=step)):
            return _found("update", weight, _of_weight(weight, pair))
        # An output only places a difference that the loss or a gradient shows.
        if (first or in_loss) and (output := _first(compare_step(pair, step, "forward"))):
            return _found("forward", output, _of_output(output, pair))
        if in_loss:
            break
        if first:
            return _found("gradients", first, of_gradients(gradients, pair))
        if weight := _first(compare_step(pair, step, "update")):
            return _found("update", weight, _of_weight(weight, pair))
    if loss and loss.step and (loss.step <= pair.steps_compared or not by_final_weights):
        text = f"the loss is {pair.variant.losses[loss.step - 1]:.6g}, not {pair.reference.losses[loss.step - 1]:.6g}"
        return Divergence("forward", loss.step, None, text + _why_no_module(pair, loss.step), loss.value, loss.limit)
    for step in range(1, pair.steps_compared + 1) if by_final_weights else ():
        compared = compare_step(pair, step, "update", forgiving=False)
        if any(each.departs and each.name == by_final_weights for each in compared) and (weight := _first(compared)):
            return _found("update", weight, _of_weight(weight, pair))
    return None


def _in_most_updates(pair: Comparison, before: int) -> TensorDiff | None:
    """A few elements that went the other way excuse one tensor's update, but not a common factor in most."""
    for step in range(1, before):
        compared = compare_step(pair, step, "update", forgiving=False)
        scaled = [each for each in compared if each.departs and _factor_of_update(each, pair)]
        if 2 * len(scaled) > len(compared):
            return scaled[0]
    return None


def _first(compared: list[TensorDiff]) -> TensorDiff | None:
    return next((each for each in compared if each.departs), None)


def _found(kind: CauseKind, compared: TensorDiff, text: str) -> Divergence:
    error = compared.error if math.isfinite(compared.error) else None
    return Divergence(kind, compared.step, compared.name, text, error, compared.limit)


def _why_no_module(pair: Comparison, step: int) -> str:
    if compare_step(pair, step, "forward"):
        return ", though every module's output agrees"
    compiled = any(side.job.compiler.kind != "eager" for side in (pair.reference, pair.variant))
    return "; under a compiler no module is watched" * compiled


def _of_output(output: TensorDiff, pair: Comparison) -> str:
    if not output.ours.finite:
        return f"the output of {output.name} is not finite{on_ranks(output.ours, pair.variant.job.ranks)}"
    if (ours := output.ours.entry.elements) != (theirs := output.theirs.entry.elements):
        return f"the output of {output.name} has {ours} elements over the global batch, not {theirs}"
    return f"the output of {of_one(output, pair)}"


def _moves(weight: TensorDiff, pair: Comparison) -> list[Values]:
    sides = ((weight.ours, pair.variant), (weight.theirs, pair.reference))
    return [row.sketch - side.history.row(weight.step - 1, "update", weight.name).sketch for row, side in sides]


def _factor_of_update(weight: TensorDiff, pair: Comparison) -> float | None:
    ours, theirs = _moves(weight, pair)
    return common_factor([(ours, theirs, weight.limit * weight.unit)])


def _of_weight(weight: TensorDiff, pair: Comparison) -> str:
    name, entry = weight.name, weight.ours.entry
    if not weight.ours.finite:
        return f"{name} is no longer finite{on_ranks(weight.ours, pair.variant.job.ranks)}"
    if entry.spread:
        return f"rank {entry.odd_rank} has another {name} than rank 0"
    if not _moves(weight, pair)[0].any():
        return f"{name} does not move"
    if factor := _factor_of_update(weight, pair):
        return f"{name} moves {times(factor)} as far as in {pair.reference.name}"
    return f"{name} is off by {figure(weight.error)} times its update"
