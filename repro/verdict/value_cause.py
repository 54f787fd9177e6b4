"""Names the cause: the first thing that differs, in the order in which training meets them."""

from repro.analysis.comparison import Comparison
from repro.analysis.divergence import first_divergence
from repro.analysis.tolerance import tolerance
from repro.case.invariants import CheckName, Invariant
from repro.checks.gradients import gradients
from repro.checks.loss import compare_losses
from repro.checks.shapes import LAYOUTS, local_differences
from repro.checks.weights import weights
from repro.protocol.job import Job
from repro.results.finding import Cause, Finding, attempt
from repro.utils.text import listing


def layout_cause(pair: Comparison) -> Cause:
    if pair.shape_problems:
        return Cause("layout", f"The variants do not train the same tensors: {pair.shape_problems[0]}.")
    _, ours, theirs = local_differences(pair)[0]
    how = f"{LAYOUTS[ours.layout]} in {pair.variant.name} and {LAYOUTS[theirs.layout]} in {pair.reference.name}"
    if ours.layout == theirs.layout:
        how = "a different share of them"
    return Cause("layout", f"The shapes are two layouts of the same tensors: a rank holds {how}.")


def value_cause(pair: Comparison, invariants: list[Invariant]) -> Cause:
    """For a pair whose trained values differ."""
    ours, theirs = pair.variant.name, pair.reference.name
    if pair.shape_problems:
        return layout_cause(pair)
    if cause := start_cause(pair):
        return cause

    def limits_of(check: CheckName) -> Invariant:
        return next((each for each in invariants if each.check == check), Invariant(check=check))

    ended = attempt(weights, pair, limits_of("weights"))
    found = first_divergence(pair, ended.tensor if ended.result == "violated" else None)
    if (step := pair.first_step_with_other_data) and not (found and found.step < step):
        summary = f"{ours} and {theirs} start equal, but train on different batches from step {step}"
        return Cause("data", f"{summary}{_repeated_data(pair, step)}.", step)
    if found:
        because = _optimizer_difference(pair) * (found.kind == "update")
        summary = f"From equal weights and batches, {ours} first departs from {theirs} {found}{because}."
        return Cause(found.kind, summary, found.step, found.tensor)

    # The records have no history, or the case's limit is finer than rounding.
    first_loss = compare_losses(pair, tolerance(pair, limits_of("loss")), steps=1)
    if first_loss.result == "violated":
        summary = f"From equal weights and batches, the first loss of {ours} differs: {first_loss.summary}."
        return Cause("forward", summary, 1)
    first_gradients = attempt(gradients, pair, limits_of("gradients"))
    if first_gradients.result != "held":
        summary = f"The first loss agrees, but not the gradients of {ours}: {first_gradients.summary}."
        return Cause("gradients", summary, first_gradients.step, first_gradients.tensor)
    summary = f"The start, the batches, the first loss and the first gradients agree; {ours} then updates differently"
    return Cause("update", f"{summary}{_optimizer_difference(pair)}.", tensor=ended.tensor)


def start_cause(pair: Comparison) -> Cause | None:
    tensors, buffers = pair.different("start"), pair.different("buffers")
    if not tensors and not buffers:
        return None
    total = len(pair.reference.snapshot("start"))
    what = f"{len(tensors)} of {total} weights" if tensors else f"the buffers {listing(buffers)}"
    summary = f"{pair.variant.name} and {pair.reference.name} never started equal: {what} differ before step 1."
    jobs = (pair.variant.job, pair.reference.job)
    if jobs[0].training.seed != jobs[1].training.seed:
        summary += " Their seeds differ."
    elif jobs[0].sharding.kind != jobs[1].sharding.kind and any(map(_fills_in_its_own_start, jobs)):
        summary += " A sharding wrapper that fills in a model from the meta device draws the weights in its own way."
    return Cause("initial_weights", summary, 0, (pair.in_order(tensors, "update") or buffers)[0])


def _fills_in_its_own_start(job: Job) -> bool:
    return job.model.on_meta and job.passes[0].start == "own"


def control_sentence(control: Comparison, findings: list[Finding], invariants: list[Invariant]) -> str:
    """What the rerun from a shared start adds to an `initial_weights` cause."""
    if violated := [finding.check for finding in findings if finding.result == "violated"]:
        second = value_cause(control, invariants).summary
        return f"That is not all: from one shared start, {listing(violated)} still differ. {second}"
    if undecided := [finding for finding in findings if finding.result == "inconclusive"]:
        return f"Whether that is all is not known: in the control, {undecided[0].summary}."
    return f"From one shared start, they agree in {listing(finding.check for finding in findings)}."


def _repeated_data(pair: Comparison, step: int) -> str:
    sides = [[tuple(rank.samples) for rank in side.steps[step - 1]] for side in (pair.variant, pair.reference)]
    ours, theirs = ([sample for rank in side for sample in rank] for side in sides)
    if len(ours) != len(theirs):
        return f": it has {len(ours)} samples, not {len(theirs)}"
    first_with: dict[tuple[str, ...], int] = {}
    for rank, samples in enumerate(sides[0] if len(set(ours)) < len(set(theirs)) else ()):
        if first_with.setdefault(samples, rank) != rank:
            return f": rank {rank} repeats the batch of rank {first_with[samples]}"
    return ""


def _optimizer_difference(pair: Comparison) -> str:
    for setting in ("name", "momentum"):
        ours, theirs = (getattr(side.job.optimizer, setting) for side in (pair.variant, pair.reference))
        if ours != theirs:
            return f"; its optimizer's {setting} is {ours}, not {theirs}"
    for setting in ("learning_rate", "weight_decay"):
        ours, theirs = (getattr(side.job.training, setting) for side in (pair.variant, pair.reference))
        if ours != theirs:
            return f"; its {setting} is {ours:g}, not {theirs:g}"
    return ""
