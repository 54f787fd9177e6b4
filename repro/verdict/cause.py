"""Explains a violated finding. The row of its check says under `explained_by` which function here does that."""

from dataclasses import replace
from itertools import chain

from repro.analysis.comparison import Comparison
from repro.analysis.divergence import compare_losses, first_divergence
from repro.analysis.memory import describe_shares, sentence_about
from repro.checks.gradients import gradients
from repro.checks.shapes import LAYOUT_NAMES, local_differences
from repro.checks.weights import weights
from repro.registry.checks import GRADIENTS, LOSS, WEIGHTS, WRONG_REFERENCE
from repro.results.finding import Cause, Finding, FindingRole, attempt
from repro.results.variant_records import VariantRecords
from repro.utils.text import gigabytes, listing
from repro.verdict.evaluate import CellEvaluator


def cause_of(cell: CellEvaluator, finding: Finding) -> Cause:
    """Return the cause of a violated finding that sets the status."""
    variant = next(variant for variant in cell.variants if variant.name == finding.variant)
    result, method = cell.results[finding], finding.spec.explained_by
    if result.kind:
        who = f"{finding.label} is itself wrong:" if finding.code == WRONG_REFERENCE else f"In {finding.label},"
        summary = f"{who} {finding.summary}.{_sentence_on_chance(cell, variant, finding)}"
        return Cause(result.kind, summary, finding.step, finding.tensor)
    if method == "layout" and (cause := _layout_cause(cell.comparison(variant))):
        return cause
    if method == "first_divergence":
        return _value_cause(cell, variant, finding)
    if method == "memory_breakdown" or (result.failure and result.failure.lacks_gpu_memory):
        return _memory_cause(cell, finding)
    full_stop = "" if result.failure else "."  # A failure's summary ends in an error message, which is left as it is.
    summary = f"In {finding.label}, {finding.summary}{full_stop}"
    return Cause(finding.spec.cause_kind, summary, finding.step, finding.tensor)


def _sentence_on_chance(cell: CellEvaluator, variant: VariantRecords, explained: Finding) -> str:
    """Return a sentence, with a space before it, if another finding says that the variant differs from its rerun."""
    others = [finding for finding in cell.findings_of(variant) if finding is not explained]
    varies = any("rerun" in finding.spec.needs and finding.result == "violated" for finding in others)
    return " It does not match its own rerun either, so chance plays a part." if varies else ""


def _layout_cause(comparison: Comparison) -> Cause | None:
    """Explain how the full tensors differ in shape, or else how their shards do. Return None if neither differs."""
    if comparison.shape_problems:
        return Cause("layout", f"The variants do not train the same tensors: {comparison.shape_problems[0]}.")
    if not (differences := local_differences(comparison)):
        return None
    actual, expected = (LAYOUT_NAMES[shard.layout] for shard in differences[0][1:])
    holds = f"{actual} in {comparison.variant.name} and {expected} in {comparison.reference.name}"
    if actual == expected:
        holds = "a different share of them"
    return Cause("layout", f"The shapes are two layouts of the same tensors: a rank holds {holds}.")


def _value_cause(cell: CellEvaluator, variant: VariantRecords, explained: Finding) -> Cause:
    """Explain trained values that differ, and add what the control pass, the shapes and the rerun show."""
    cause = _first_difference(cell, variant, explained.role)
    sentences = [cause.summary]
    if explained.role == "float32":
        sentences.append(f"That is in float32; in {variant.values.main.dtype}, rounding could have explained it.")
    if cell.findings_of(variant, "control"):
        sentences.append(_sentence_on_control(cell, variant))
    violated = [finding.spec for finding in cell.findings_of(variant) if finding.result == "violated"]
    shapes_differ = cause.kind != "layout" and any(check.explained_by == "layout" for check in violated)
    if shapes_differ and (layout := _layout_cause(cell.comparison(variant))):
        sentences.append(layout.summary)
    return replace(cause, summary=" ".join(sentences) + _sentence_on_chance(cell, variant, explained))


def _first_difference(cell: CellEvaluator, variant: VariantRecords, role: FindingRole) -> Cause:
    """Return the first thing that differs in one pass: the shapes, the initial weights, a batch or a step's values."""
    comparison, name, reference = cell.comparison(variant, role), variant.name, cell.reference.name
    if cause := _layout_cause(comparison) if comparison.shape_problems else _start_cause(comparison):
        return cause
    final_weights = attempt(weights, cell.context(WEIGHTS, variant, role))
    divergence = first_divergence(comparison, final_weights.tensor if final_weights.result == "violated" else None)
    if (step := comparison.first_step_with_other_data) and not (divergence and divergence.step < step):
        summary = f"{name} and {reference} start equal, but train on different batches from step {step}"
        return Cause("data", f"{summary}{_how_batches_differ(comparison, step)}.", step)
    if divergence:
        setting = _how_optimizers_differ(comparison) if divergence.kind == "update" else ""
        summary = f"From equal weights and batches, {name} first diverges from {reference} {divergence}{setting}."
        return Cause(divergence.kind, summary, divergence.step, divergence.tensor)

    # The records have no history, or the case's limit is finer than rounding, so only the case's own limits can tell.
    first_loss = compare_losses(comparison, comparison.tolerance("loss", cell.run.invariant_for(LOSS)), steps=1)
    if first_loss.result == "violated":
        summary = f"From equal weights and batches, the first loss of {name} differs: {first_loss.summary}."
        return Cause("forward", summary, 1)
    first_gradients = attempt(gradients, cell.context(GRADIENTS, variant, role))
    if first_gradients.result != "held":
        summary = f"The first loss agrees, but not the gradients of {name}: {first_gradients.summary}."
        return Cause("gradients", summary, first_gradients.step, first_gradients.tensor)
    summary = f"The start, the batches, the first loss and the first gradients agree; {name} then updates differently"
    return Cause("update", f"{summary}{_how_optimizers_differ(comparison)}.", tensor=final_weights.tensor)


def _start_cause(comparison: Comparison) -> Cause | None:
    """Explain weights or buffers that differ before step 1. Return None if none do."""
    tensors, buffers = comparison.unequal_tensors("start"), comparison.unequal_tensors("buffers")
    if not tensors and not buffers:
        return None
    variant, reference = comparison.sides
    total, jobs = len(reference.snapshot("start")), (variant.job, reference.job)
    what = f"{len(tensors)} of {total} weights" if tensors else f"the buffers {listing(buffers)}"
    summary = f"{variant.name} and {reference.name} never started equal: {what} differ before step 1."
    wrapper_initializes = any(job.model.on_meta and job.passes[0].start == "own" for job in jobs)
    if variant.job.training.seed != reference.job.training.seed:
        summary += " Their seeds differ."
    elif variant.job.sharding.kind != reference.job.sharding.kind and wrapper_initializes:
        summary += " A sharding wrapper that fills in a model from the meta device draws the weights in its own way."
    return Cause("initial_weights", summary, 0, (comparison.in_execution_order(tensors, "update") or buffers)[0])


def _sentence_on_control(cell: CellEvaluator, variant: VariantRecords) -> str:
    """Return what the control pass, which starts from shared weights, adds to a difference in the initial weights."""
    findings = cell.findings_of(variant, "control")
    if violated := [finding.check for finding in findings if finding.result == "violated"]:
        second_cause = _first_difference(cell, variant, "control").summary
        return f"That is not all: from one shared start, {listing(violated)} still differ. {second_cause}"
    if undecided := [finding for finding in findings if finding.result == "inconclusive"]:
        return f"Whether that is all is not known: in the control, {undecided[0].summary}."
    return f"From one shared start, they agree in {listing(finding.check for finding in findings)}."


def _how_batches_differ(comparison: Comparison, step: int) -> str:
    """Return a phrase if the variant's global batch has another size at a step, or one rank repeats another's part."""
    by_rank, reference_by_rank = ([rank.samples for rank in side.steps[step - 1]] for side in comparison.sides)
    actual, expected = list(chain(*by_rank)), list(chain(*reference_by_rank))
    if len(actual) != len(expected):
        return f": it has {len(actual)} samples, not {len(expected)}"
    if len(set(actual)) < len(set(expected)):
        for rank, samples in enumerate(by_rank):
            if by_rank.index(samples) != rank:
                return f": rank {rank} repeats the batch of rank {by_rank.index(samples)}"
    return ""


def _how_optimizers_differ(comparison: Comparison) -> str:
    """Return a phrase for the first optimizer setting in which the two jobs differ, if there is one."""
    for setting in ("name", "momentum"):
        actual, expected = (getattr(side.job.optimizer, setting) for side in comparison.sides)
        if actual != expected:
            return f"; its optimizer's {setting} is {actual}, not {expected}"
    for setting in ("learning_rate", "weight_decay"):
        actual, expected = (getattr(side.job.training, setting) for side in comparison.sides)
        if actual != expected:
            return f"; its {setting} is {actual:g}, not {expected:g}"
    return ""


def _memory_cause(cell: CellEvaluator, finding: Finding) -> Cause:
    """Explain an excess of GPU memory by the gap to the reference, or else by the parts of the variant's own peak."""
    row = next((row for row in cell.memory if row.variant == finding.variant), None)
    if row and row.gap and row.gap.size > 0:
        more = f"{finding.label} needs {gigabytes(row.gap.size)} more than {cell.reference.name} at its peak"
        kinds = f"{describe_shares(row.gap.by_module)}. {row.gap.attributed:.0%} of it is attributed"
        return Cause("memory", f"{more}: {kinds}.{sentence_about(row.tensors, row.gap.size)}")
    if row and row.peak and row.by_module:
        need = f"{gigabytes(row.peak.needed)} with no limit" if row.peak.needed else row.peak
        tensors = "" if row.gap else sentence_about(row.tensors, row.peak.value)
        return Cause("memory", f"{finding.label} needs {need}: {describe_shares(row.by_module)}.{tensors}")
    what = "" if finding.label in cell.failures else "the peak of GPU memory is over its limit: "
    summary = f"In {finding.label}, {what}{cell.failures.get(finding.label, finding).summary}."
    return Cause("memory", f"{summary} No breakdown of that memory could be read.")
