"""`repeatable`: trained again in fresh processes, a variant gives the same values."""

from repro.analysis.comparison import Comparison
from repro.analysis.divergence import first_divergence
from repro.analysis.tolerance import within_its_reach
from repro.results.failures import first_failure
from repro.results.finding import CheckResult, Inconclusive, LimitSource


def repeatable(pair: Comparison) -> CheckResult:
    """The pair's reference is the first run, and its variant the rerun."""
    if pair.reference.folders and not pair.variant.finished:
        raise Inconclusive(f"its rerun did not finish: {first_failure(pair.variant.launched).summary}")
    pair.require_same_shapes()
    finite = all(each.finite() for each in pair.reference.snapshot("start").values())
    if finite and (names := pair.different("start")):
        summary = f"its rerun starts from other weights, {names[0]} first"
        return CheckResult("violated", summary, len(names), 0, "exact", 0, names[0], "initial_weights")
    if step := pair.first_step_with_other_data:
        return CheckResult(
            "violated", f"its rerun gets other batches from step {step}", 1, 0, "exact", step, None, "data"
        )
    source: LimitSource = "calibration" if pair.yardstick else "default"
    found = first_divergence(pair)
    if found is None and not pair.different("end") and pair.reference.losses == pair.variant.losses:
        return CheckResult("held", "its rerun gives the same losses and weights, bit for bit", 0, 0, "exact")
    if found is None:
        return CheckResult("held", "its rerun differs by no more than rounding", limit_from=source)
    answer = CheckResult(
        "violated", f"its rerun departs {found}", found.error, found.limit, source, found.step, found.tensor, found.kind
    )
    check = "weights" if found.kind == "update" else "gradients" if found.tensor else "loss"
    return within_its_reach(answer, pair, check)
