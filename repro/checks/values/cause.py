"""Names the cause: the first thing that differs, in the order in which training meets them."""

from repro.base.text import listing
from repro.case.invariants import CheckName, Invariant
from repro.checks.finding import Cause, Finding, attempt
from repro.checks.values.gradients import gradients
from repro.checks.values.loss import compare_losses
from repro.checks.values.pair import Pair
from repro.checks.values.shapes import LAYOUTS, local_differences
from repro.checks.values.tolerance import tolerance


def layout_cause(pair: Pair) -> Cause:
    if pair.shape_problems:
        return Cause("layout", f"The variants do not train the same tensors: {pair.shape_problems[0]}.")
    _, ours, theirs = local_differences(pair)[0]
    how = f"{LAYOUTS[ours.layout]} in {pair.variant.name} and {LAYOUTS[theirs.layout]} in {pair.reference.name}"
    if ours.layout == theirs.layout:
        how = "a different share of them"
    return Cause("layout", f"The shapes are two layouts of the same tensors: a rank holds {how}.")


def value_cause(pair: Pair, invariants: list[Invariant]) -> Cause:
    """For a pair whose trained values differ."""
    ours, theirs = pair.variant.name, pair.reference.name
    if pair.shape_problems:
        return layout_cause(pair)
    if cause := start_cause(pair):
        return cause
    if step := pair.first_step_with_other_data:
        return Cause("data", f"{ours} and {theirs} start equal, but train on different batches from step {step}.")

    def limits_of(check: CheckName) -> Invariant:
        return next((each for each in invariants if each.check == check), Invariant(check=check))

    first_loss = compare_losses(pair, tolerance(pair, limits_of("loss")), steps=1)
    if first_loss.result == "violated":
        return Cause(
            "forward", f"From equal weights and batches, the first loss of {ours} differs: {first_loss.summary}."
        )
    first_gradients = attempt(gradients, pair, limits_of("gradients"))
    if first_gradients.result != "held":
        return Cause(
            "gradients", f"The first loss agrees, but not the first gradients of {ours}: {first_gradients.summary}."
        )
    summary = f"The start, the batches, the first loss and the first gradients agree; {ours} then updates differently"
    return Cause("update", f"{summary}{_optimizer_difference(pair)}.")


def start_cause(pair: Pair) -> Cause | None:
    weights, buffers = pair.different("start"), pair.different("buffers")
    if not weights and not buffers:
        return None
    total = len(pair.reference.snapshot("start"))
    what = f"{len(weights)} of {total} weights" if weights else f"the buffers {listing(buffers)}"
    summary = f"{pair.variant.name} and {pair.reference.name} never started equal: {what} differ before step 1."
    jobs = (pair.variant.job, pair.reference.job)
    if jobs[0].training.seed != jobs[1].training.seed:
        summary += " Their seeds differ."
    elif jobs[0].sharding.kind != jobs[1].sharding.kind and any(job.model.on_meta for job in jobs):
        summary += " A sharding wrapper that fills in a model from the meta device draws the weights in its own way."
    return Cause("initial_weights", summary)


def control_sentence(control: Pair, findings: list[Finding], invariants: list[Invariant]) -> str:
    """What the rerun from a shared start adds to an `initial_weights` cause."""
    if violated := [finding.check for finding in findings if finding.result == "violated"]:
        second = value_cause(control, invariants).summary
        return f"That is not all: from one shared start, {listing(violated)} still differ. {second}"
    if undecided := [finding for finding in findings if finding.result == "inconclusive"]:
        return f"Whether that is all is not known: in the control, {undecided[0].summary}."
    return f"From one shared start, they agree in {listing(finding.check for finding in findings)}."


def _optimizer_difference(pair: Pair) -> str:
    for setting in ("learning_rate", "weight_decay"):
        ours, theirs = (getattr(side.job.training, setting) for side in (pair.variant, pair.reference))
        if ours != theirs:
            return f": its {setting} is {ours:g}, not {theirs:g}"
    return ""
