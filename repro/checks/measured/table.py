"""A cell's memory figures, measured beside reported."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from repro.case.invariants import Invariant
from repro.checks.finding import Result, Undecided
from repro.checks.measured.breakdown import Gap, by_kind, gap_between, shares_at
from repro.checks.measured.peak import Peak, peak_of
from repro.checks.measured.peak_memory import judge_peak
from repro.checks.question import Question
from repro.checks.subject import Subject
from repro.contract.records import MemoryKind, Share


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


def memory_rows(subjects: list[Subject], question: Question) -> list[MemoryRow]:
    rows = [_row(subject, question) for subject in subjects]
    reference = rows[0]
    invariant = next((each for each in question.invariants if each.check == "peak_memory"), None)
    for row in rows:
        if row is not reference and row.by_module and reference.by_module:
            row.gap = gap_between(row.by_module, reference.by_module)
        if invariant and row.reported and (row is not reference or invariant.max is not None):
            row.reported_result = _judge_reported(row, reference, invariant, question.gpu_memory)
    return [row for row in rows if row.peak or row.reported]


def _row(subject: Subject, question: Question) -> MemoryRow:
    row = MemoryRow(subject.unit.cell, subject.name)
    figures = [each.peak_memory for each in question.reported if (each.cell, each.variant) == (row.cell, row.variant)]
    row.reported = figures[0] if figures else None
    with suppress(Undecided):  # The findings say why.
        row.peak = peak = peak_of(subject)
        if (card := subject.card) and peak.basis != "out_of_memory":
            row.fits = (
                "no" if peak.lowest > card else "yes" if max(peak.highest, peak.reserved or 0) <= card else "perhaps"
            )
        if peak.basis != "out_of_memory":
            row.by_module = shares_at(peak, subject)
            row.by_kind = by_kind(row.by_module)
    return row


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
