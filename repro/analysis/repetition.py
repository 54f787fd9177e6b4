"""Compares two trainings of one variant, which should give the same values."""

from repro.analysis.calibration import BoundedQuantity
from repro.analysis.comparison import Comparison
from repro.analysis.coverage import judge_steps
from repro.analysis.divergence import first_divergence
from repro.analysis.step_diff import describe_gradients
from repro.results.failures import first_failure
from repro.results.finding import CheckResult, Inconclusive, LimitSource, attempt


def compare_repetition(runs: Comparison, second: str) -> CheckResult:
    """Compare the comparison's reference with its variant, which repeats it and which the summary calls `second`."""
    if runs.reference.folders and not runs.variant.finished:
        raise Inconclusive(f"{second} did not finish: {first_failure(runs.variant.parent).summary}")
    runs.require_same_shapes()
    starts_finite = all(tensor.finite() for tensor in runs.reference.snapshot("start").values())
    if starts_finite and (names := runs.unequal_tensors("start")):
        summary, code = f"{second} starts from other weights, {names[0]} first", "different_start"
        return CheckResult.exact(summary, len(names), step=0, tensor=names[0], code=code, kind="initial_weights")
    if step := runs.first_step_with_other_data:
        summary = f"{second} gets other batches from step {step}"
        return CheckResult.exact(summary, 1, step=step, code="different_batches", kind="data")
    source: LimitSource = "calibration" if runs.noise_floor else "default"
    first = first_divergence(runs)
    if first is None and not runs.unequal_tensors("end") and runs.reference.losses == runs.variant.losses:
        return CheckResult.exact(f"{second} gives the same losses and weights, bit for bit")
    if first is None:
        gradients = attempt(judge_steps, runs, "gradients", describe_gradients)
        if gradients.is_too_coarse and not gradients.coverage:
            raise Inconclusive(f"{second} differs: {gradients.summary}")
        summary = f"{second} differs by no more than rounding"
        return CheckResult("held", summary, limit_from=source, coverage=gradients.coverage, gap=gradients.gap)
    details = (first.step, first.tensor, "different_values", first.kind)
    result = CheckResult("violated", f"{second} diverges {first}", first.error, first.limit, source, *details)
    quantity: BoundedQuantity = "weights" if first.kind == "update" else "gradients" if first.tensor else "loss"
    return runs.unless_limit_is_unproven(result, quantity)
