"""A cell's memory figures, measured beside reported."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from repro.analysis.memory_breakdown import MOST_LISTED, Gap, by_kind, gap_between, shares_at, surplus, tensors_at
from repro.analysis.peak import Peak, peak_of, uncounted_bytes
from repro.case.invariants import Invariant
from repro.checks.peak_memory import judge_peak
from repro.protocol.records import MemoryKind, MemoryShare, TensorGroup
from repro.results.finding import Inconclusive, Result
from repro.results.run_spec import RunSpec
from repro.results.variant_records import VariantRecords


@dataclass
class MemoryRow:
    cell: str | None
    variant: str
    peak: Peak | None = None
    fits: Literal["yes", "no", "perhaps"] | None = None
    """On the reporter's card. Perhaps: the tensors do, but not all that the allocator reserved for them."""
    by_kind: dict[MemoryKind, int] | None = None
    by_module: list[MemoryShare] | None = None
    gap: Gap | None = None
    """To the reference."""
    reported: int | Literal["OOM"] | None = None
    reported_result: Result | None = None
    """What the case's own check makes of the reporter's figures."""
    needed: int | None = None
    """After running out of a virtual GPU's memory: the peak with no limit."""
    tensors: list[TensorGroup] = field(default_factory=list)
    """The largest parts of its gap; or of its peak, where it has no gap."""


def memory_rows(subjects: list[VariantRecords], question: RunSpec) -> list[MemoryRow]:
    rows = [_row(subject, question) for subject in subjects]
    reference = rows[0]
    invariant = next((each for each in question.invariants if each.check == "peak_memory"), None)
    for row in rows:
        if row is not reference and row.by_module and reference.by_module:
            row.gap = gap_between(row.by_module, reference.by_module)
            extra = surplus(row.tensors, reference.tensors)
            row.tensors = [group for group in extra if row.gap.by_kind.get(group.kind, 0) > 0]
        if invariant and row.reported and (row is not reference or invariant.max is not None):
            reporters_bytes = None if question.other_gpu else question.gpu_memory
            row.reported_result = _judge_reported(row, reference, invariant, reporters_bytes)
    for row in rows:
        del row.tensors[MOST_LISTED:]
    return [row for row in rows if row.peak or row.reported]


def _row(subject: VariantRecords, question: RunSpec) -> MemoryRow:
    row = MemoryRow(subject.unit.cell, subject.name)
    figures = [each.peak_memory for each in question.reported if (each.cell, each.variant) == (row.cell, row.variant)]
    row.reported = figures[0] if figures else None
    with suppress(Inconclusive):  # The findings say why.
        row.peak = peak = peak_of(subject)
        row.needed = peak.needed
        if peak.basis != "out_of_memory" or peak.needed:
            row.fits = _fits(peak, subject)
            row.by_module = shares_at(peak, subject)
            row.by_kind = by_kind(row.by_module)
            row.tensors = tensors_at(peak, subject)
    return row


def _fits(peak: Peak, subject: VariantRecords) -> Literal["yes", "no", "perhaps"] | None:
    if subject.card is None:
        return None
    if peak.lowest > subject.card:
        return "no"
    most = max(peak.highest + uncounted_bytes(subject), peak.reserved or 0)
    return "yes" if most <= subject.card and peak.basis != "out_of_memory" else "perhaps"


def _judge_reported(row: MemoryRow, reference: MemoryRow, invariant: Invariant, card: int | None) -> Result:
    def as_peak(of: MemoryRow) -> Peak:
        if isinstance(of.reported, int):
            return Peak(of.reported)
        if of.reported is None or card is None:
            raise Inconclusive("the report has no such figure")
        return Peak(card, "out_of_memory")

    if row is reference:
        invariant = invariant.model_copy(update={"max_ratio": None})
    try:
        return judge_peak(as_peak(row), lambda: as_peak(reference), reference.variant, invariant).result
    except Inconclusive:
        return "inconclusive"
