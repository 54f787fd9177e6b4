"""A cell's memory figures, measured beside reported."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from repro.case.invariants import Invariant
from repro.checks.finding import Result, Undecided
from repro.checks.measured.breakdown import Gap, by_kind, gap_between, shares_at, tensors_at
from repro.checks.measured.peak import Peak, peak_of
from repro.checks.measured.peak_memory import judge_peak
from repro.checks.measured.tensors import MOST_LISTED, surplus
from repro.checks.question import Question
from repro.checks.subject import Subject
from repro.checks.virtual import uncounted_bytes
from repro.contract.records import MemoryKind, Share, Tensors


@dataclass
class MemoryRow:
    cell: str | None
    variant: str
    peak: Peak | None = None
    fits: Literal["yes", "no", "perhaps"] | None = None
    """On the reporter's card. Perhaps: the tensors do, but not all that the allocator reserved for them."""
    by_kind: dict[MemoryKind, int] | None = None
    by_module: list[Share] | None = None
    gap: Gap | None = None
    """To the reference."""
    reported: int | Literal["OOM"] | None = None
    reported_result: Result | None = None
    """What the case's own check makes of the reporter's figures."""
    needed: int | None = None
    """After running out of a virtual GPU's memory: the peak with no limit."""
    tensors: list[Tensors] = field(default_factory=list)
    """The largest parts of its gap; or of its peak, where it has no gap."""


def memory_rows(subjects: list[Subject], question: Question) -> list[MemoryRow]:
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


def _row(subject: Subject, question: Question) -> MemoryRow:
    row = MemoryRow(subject.unit.cell, subject.name)
    figures = [each.peak_memory for each in question.reported if (each.cell, each.variant) == (row.cell, row.variant)]
    row.reported = figures[0] if figures else None
    with suppress(Undecided):  # The findings say why.
        row.peak = peak = peak_of(subject)
        row.needed = peak.needed
        if peak.basis != "out_of_memory" or peak.needed:
            row.fits = _fits(peak, subject)
            row.by_module = shares_at(peak, subject)
            row.by_kind = by_kind(row.by_module)
            row.tensors = tensors_at(peak, subject)
    return row


def _fits(peak: Peak, subject: Subject) -> Literal["yes", "no", "perhaps"] | None:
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
            raise Undecided("the report has no such figure")
        return Peak(card, "out_of_memory")

    if row is reference:
        invariant = invariant.model_copy(update={"max_ratio": None})
    try:
        return judge_peak(as_peak(row), lambda: as_peak(reference), reference.variant, invariant).result
    except Undecided:
        return "inconclusive"
