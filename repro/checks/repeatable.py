"""The check `repeatable`: when a variant is trained again in fresh processes, it gives the same values."""

from dataclasses import replace

from repro.analysis.calibration import BoundedQuantity
from repro.analysis.comparison import Comparison
from repro.analysis.context import CheckContext
from repro.analysis.coverage import judge_steps
from repro.analysis.divergence import first_divergence
from repro.analysis.step_diff import describe_gradients
from repro.results.failures import first_failure
from repro.results.finding import CheckResult, Inconclusive, LimitSource, attempt


def repeatable(context: CheckContext) -> CheckResult:
    """Compare the variant's rerun with its first run, within the limits that the cell's reference calibrates."""
    variant = context.variant
    return _compare(replace(context.comparison, reference=variant.values.main, variant=variant.rerun.main))


def _compare(runs: Comparison) -> CheckResult:
    """Compare two runs of one variant, of which the comparison's reference is the first and its variant the rerun."""
    if runs.reference.folders and not runs.variant.finished:
        raise Inconclusive(f"its rerun did not finish: {first_failure(runs.variant.parent).summary}")
    runs.require_same_shapes()
    starts_finite = all(tensor.finite() for tensor in runs.reference.snapshot("start").values())
    if starts_finite and (names := runs.unequal_tensors("start")):
        summary, code = f"its rerun starts from other weights, {names[0]} first", "different_start"
        return CheckResult.exact(summary, len(names), step=0, tensor=names[0], code=code, kind="initial_weights")
    if step := runs.first_step_with_other_data:
        summary = f"its rerun gets other batches from step {step}"
        return CheckResult.exact(summary, 1, step=step, code="different_batches", kind="data")
    source: LimitSource = "calibration" if runs.noise_floor else "default"
    first = first_divergence(runs)
    if first is None and not runs.unequal_tensors("end") and runs.reference.losses == runs.variant.losses:
        return CheckResult.exact("its rerun gives the same losses and weights, bit for bit")
    if first is None:
        gradients = attempt(judge_steps, runs, "gradients", describe_gradients)
        if gradients.is_too_coarse and not gradients.coverage:
            raise Inconclusive(f"its rerun differs: {gradients.summary}")
        summary = "its rerun differs by no more than rounding"
        return CheckResult("held", summary, limit_from=source, coverage=gradients.coverage, gap=gradients.gap)
    details = (first.step, first.tensor, "different_values", first.kind)
    result = CheckResult("violated", f"its rerun diverges {first}", first.error, first.limit, source, *details)
    quantity: BoundedQuantity = "weights" if first.kind == "update" else "gradients" if first.tensor else "loss"
    return runs.unless_limit_is_unproven(result, quantity)
