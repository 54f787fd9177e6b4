"""The cause of a violated finding, in words."""

from dataclasses import replace

from repro.analysis.memory_breakdown import largest, sentence_about
from repro.checks.table import SHAPE_CHECKS, VALUE_CHECKS
from repro.results.finding import Cause, Finding
from repro.results.variant_records import VariantRecords
from repro.utils.text import gigabytes
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.value_cause import control_sentence, layout_cause, value_cause


def cause_of(cell: CellEvaluator, finding: Finding) -> Cause:
    """`finding` is a violated one of `cell`."""
    subject = next(each for each in cell.subjects if each.name == finding.variant)
    if finding.check in SHAPE_CHECKS:
        return layout_cause(cell.pair(subject, "main"))
    if kind := cell.answers[finding].kind:
        who = f"{finding.label} is itself wrong:" if finding.check in VALUE_CHECKS else f"In {finding.label},"
        return Cause(kind, f"{who} {finding.summary}.{_chance(cell, subject, finding)}", finding.step, finding.tensor)
    if finding.check in VALUE_CHECKS:
        return _value_cause(cell, subject, finding)
    summary = f"In {finding.label}, {finding.summary}"
    if finding.check == "step_time":
        return Cause("time", f"In {finding.label}, a step takes {finding.summary}.")
    if finding.check == "memory_growth":
        return Cause("memory", f"{summary}.")
    if finding.check == "peak_memory" or cell.failures[finding.label].kind in ("device_oom", "would_not_fit"):
        return _memory_cause(cell, finding)
    return Cause("error", summary)


def _chance(cell: CellEvaluator, subject: VariantRecords, explained: Finding) -> str:
    found = [each for each in cell.findings_of(subject, "main") if each.check == "repeatable" and each is not explained]
    varies = any(each.result == "violated" for each in found)
    return " It does not match its own rerun either, so chance plays a part." * varies


def _value_cause(cell: CellEvaluator, subject: VariantRecords, finding: Finding) -> Cause:
    pair, invariants = cell.pair(subject, "main"), cell.question.invariants
    cause = value_cause(pair, invariants)
    sentences = [cause.summary]
    if control := cell.findings_of(subject, "control"):
        sentences.append(control_sentence(cell.pair(subject, "control"), control, invariants))
    violated = [each.check for each in cell.findings_of(subject, "main") if each.result == "violated"]
    if "local_shapes" in violated and cause.kind != "layout":
        sentences.append(layout_cause(pair).summary)
    return replace(cause, summary=" ".join(sentences) + _chance(cell, subject, finding))


def _memory_cause(cell: CellEvaluator, finding: Finding) -> Cause:
    row = next((each for each in cell.memory if each.variant == finding.variant), None)
    if row and row.gap and row.gap.size > 0:
        more = f"{finding.label} needs {gigabytes(row.gap.size)} more than {cell.subjects[0].name} at its peak"
        kinds = f"{largest(row.gap.by_module)}. {row.gap.attributed:.0%} of it is attributed"
        return Cause("memory", f"{more}: {kinds}.{sentence_about(row.tensors, row.gap.size)}")
    if row and row.peak and row.by_module:
        need = f"{gigabytes(row.needed)} with no limit" if row.needed else row.peak
        tensors = "" if row.gap else sentence_about(row.tensors, row.peak.figure)
        return Cause("memory", f"{finding.label} needs {need}: {largest(row.by_module)}.{tensors}")
    return Cause("memory", f"In {finding.label}, {cell.failures.get(finding.label, finding).summary}.")
