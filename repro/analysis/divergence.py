"""Finds the first step at which a variant diverges from the reference, and in it the first loss, module or tensor."""

import math
from contextlib import suppress
from dataclasses import dataclass

from repro.analysis import step_diff
from repro.analysis.calibration import MULTIPLE
from repro.analysis.comparison import Comparison, Tolerance
from repro.analysis.step_diff import TensorDiff, compare_step, first_over_limit
from repro.registry.checks import CauseKind
from repro.results.finding import CheckResult, Inconclusive
from repro.results.tensors import Values


def compare_losses(comparison: Comparison, tolerance: Tolerance, steps: int) -> CheckResult:
    """Compare the losses of the first `steps` steps.

    The result describes the first step that is over its limit, or else the step that is nearest to its limit.
    """
    nearest, losses, reference = (0.0, 0.0, 0.0), comparison.variant.losses[:steps], comparison.reference
    for step, (actual, expected) in enumerate(zip(losses, reference.losses, strict=False), 1):
        if not math.isfinite(expected):
            raise Inconclusive(f"the loss of the reference, {reference.name}, is {expected} at step {step}")
        both = f"at step {step} it is {actual:.6g}, and {expected:.6g} in {reference.name}"
        if not math.isfinite(actual):
            return CheckResult("violated", both, step=step, code="nonfinite_loss")
        difference, limit = abs(actual - expected), loss_limit(comparison, tolerance, step)
        if difference > limit:
            summary = f"{both}: {difference:.2g} apart ({tolerance} {limit:.2g})"
            return CheckResult("violated", summary, difference, limit, tolerance.source, step, code="loss_mismatch")
        nearest = max(nearest, (difference / limit if limit else 0.0, difference, limit))
    _, difference, limit = nearest
    which = "all" if steps == len(comparison.variant.losses) else "the first"
    summary = f"{which} {steps} steps agree, to {difference:.2g} at worst ({tolerance} {limit:.2g})"
    return CheckResult("held", summary, difference, limit, tolerance.source)


def loss_limit(comparison: Comparison, tolerance: Tolerance, step: int) -> float:
    """Return the largest absolute difference between the two losses that is allowed at a step."""
    noise_floor = comparison.noise_floor if tolerance.source == "calibration" else None
    if noise_floor is None:
        return tolerance.atol + tolerance.rtol * abs(comparison.reference.losses[step - 1])
    floor, _ = noise_floor.loss_bounds(step)
    # The error of a single number is often small by chance, so the errors of the next steps count too.
    measured = noise_floor.largest_loss_error(step + 3)
    inherited = comparison.inherited_error(step) * noise_floor.loss_sensitivity
    if norm_error := comparison.norm_error(step - 1):  # Updates that are off by a share move the loss by that share.
        losses = list(filter(math.isfinite, comparison.reference.losses[:step]))
        inherited = max(inherited, norm_error * (max(losses, default=0.0) - min(losses, default=0.0)))
    # The share of close choices is the square of their error. Unlike a ReLU's, a router's choice makes the loss jump.
    rerouted_share = comparison.choice_error(step) ** 2 if comparison.routes else 0.0
    return MULTIPLE * max(measured, floor, inherited, rerouted_share * abs(comparison.reference.losses[step - 1]))


@dataclass(frozen=True)
class Divergence:
    """The first difference that is more than rounding. As text, it is a phrase that begins with "at step"."""

    kind: CauseKind
    step: int
    tensor: str | None
    """The parameter or module that differs, or None if only the loss is known to."""
    text: str
    error: float | None
    limit: float | None

    @classmethod
    def at(cls, kind: CauseKind, diff: TensorDiff, text: str) -> "Divergence":
        """Return the divergence in one tensor."""
        return cls(kind, diff.step, diff.name, text, diff.error if math.isfinite(diff.error) else None, diff.limit)

    def __str__(self) -> str:
        return f"at step {self.step}, in the {'backward' if self.kind == 'gradients' else self.kind}: {self.text}"


def first_divergence(comparison: Comparison, wrong_final_weight: str | None = None) -> Divergence | None:
    """Walk through the forward, the backward and the update of each step, and return the first difference.

    `wrong_final_weight` names a weight that is known to end wrong. If nothing else differs, it is traced back to the
    first step at which it exceeds a stricter limit.
    """
    loss = None
    with suppress(Inconclusive):
        loss = compare_losses(comparison, comparison.tolerance("loss"), len(comparison.variant.losses))
    steps = range(1, comparison.steps_compared + 1)
    for step in steps:
        gradients = compare_step(comparison, step, "gradients")
        gradient, loss_differs = first_over_limit(gradients), loss is not None and loss.step == step
        if gradient or loss_differs:
            if weight := _first_of_scaled_updates(comparison, before=step):
                return in_update(weight, comparison)
            # A module's output never counts by itself. It only locates a difference that the loss or a gradient shows.
            if output := first_over_limit(compare_step(comparison, step, "forward")):
                return _in_output(output, comparison)
            if gradient and not loss_differs:
                return Divergence.at("gradients", gradient, step_diff.describe_gradients(gradients, comparison)[1])
            if gradient and loss and comparison.variant.job.observes_script:  # Its modules' outputs are not recorded.
                of_gradients = step_diff.describe_gradients(gradients, comparison)[1]
                return Divergence.at(
                    "forward", gradient, f"{_in_loss(loss, step, comparison).text}, and {of_gradients}"
                )
            break
        if weight := first_over_limit(compare_step(comparison, step, "update")):
            return in_update(weight, comparison)
    if loss and loss.step and (loss.step in steps or not wrong_final_weight):
        return _in_loss(loss, loss.step, comparison)
    for step in steps if wrong_final_weight else ():
        weights = [diff for diff in compare_step(comparison, step, "update", allow_flips=False) if diff.exceeds_limit]
        if any(diff.name == wrong_final_weight for diff in weights):
            return in_update(weights[0], comparison)
    return None


def _first_of_scaled_updates(comparison: Comparison, before: int) -> TensorDiff | None:
    """Return the first weight of the first earlier step in which most updates are scaled by a factor.

    A few Adam steps in the other direction can explain the error of one weight, but not a factor in most of them.
    """
    for step in range(1, before):
        weights = compare_step(comparison, step, "update", allow_flips=False)
        scaled = [diff for diff in weights if diff.exceeds_limit and _factor_of_update(diff, comparison)]
        if 2 * len(scaled) > len(weights):
            return scaled[0]
    return None


def _in_loss(loss: CheckResult, step: int, comparison: Comparison) -> Divergence:
    """Return a divergence that only the loss shows, with the reason why no module can be named."""
    text = f"the loss is {comparison.variant.losses[step - 1]:.6g}, not {comparison.reference.losses[step - 1]:.6g}"
    if compare_step(comparison, step, "forward"):
        text += ", though every module's output agrees"
    elif any(side.job.compiler.kind != "eager" for side in comparison.sides):
        text += "; under a compiler no module is watched"
    return Divergence("forward", step, None, text, loss.value, loss.limit)


def _in_output(output: TensorDiff, comparison: Comparison) -> Divergence:
    """Return the divergence in a module's output."""
    elements, expected_elements = output.actual.entry.elements, output.expected.entry.elements
    if not output.actual.finite:
        text = f"{output.name} is not finite{step_diff.on_ranks(output.actual, comparison.variant.job.ranks)}"
    elif elements != expected_elements:
        text = f"{output.name} has {elements} elements over the global batch, not {expected_elements}"
    else:
        text = step_diff.describe_tensor(output, comparison)
    return Divergence.at("forward", output, f"the output of {text}")


def in_update(weight: TensorDiff, comparison: Comparison) -> Divergence:
    """Return the divergence in a weight after the optimizer's step."""
    if not weight.actual.finite:
        text = f"{weight.name} is no longer finite{step_diff.on_ranks(weight.actual, comparison.variant.job.ranks)}"
    elif weight.actual.entry.spread:
        text = f"rank {weight.actual.entry.odd_rank} holds a different {weight.name} than rank 0"
    elif not _updates(weight, comparison)[0].any():
        text = f"{weight.name} does not move"
    elif factor := _factor_of_update(weight, comparison):
        text = f"{weight.name} moves {step_diff.format_factor(factor)} as far as in {comparison.reference.name}"
    else:
        text = f"{weight.name} is off by {step_diff.format_error(weight.error)} times its update"
    return Divergence.at("update", weight, text)


def _updates(weight: TensorDiff, comparison: Comparison) -> tuple[Values, Values]:
    """Return the sketches of what this one step added to the weight, in the variant and in the reference."""
    before = [side.history.row(weight.step - 1, "update", weight.name).sketch for side in comparison.sides]
    return weight.actual.sketch - before[0], weight.expected.sketch - before[1]


def _factor_of_update(weight: TensorDiff, comparison: Comparison) -> float | None:
    return step_diff.common_factor([(*_updates(weight, comparison), weight.limit * weight.unit)])
