"""The verdict's memory table: each variant's peak beside the reported one, and where the memory went.

After the steps that give the peak, the worker traces one more step and attributes every allocation at its peak to a
kind, a module and a tensor. This module splits the peak in that way, and subtracts the reference's to explain a gap.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from repro.analysis.memory_breakdown import MemoryGap, by_kind, gap_between, shares_at, surplus, tensors_at
from repro.analysis.peak import Peak, judge_peak, peak_of, uncounted_bytes
from repro.case.invariants import Invariant
from repro.protocol.records import MemoryKind, MemoryShare, TensorGroup
from repro.results.finding import Inconclusive, Result
from repro.results.run_spec import RunSpec
from repro.results.variant_records import VariantRecords

_MOST_LISTED = 8


@dataclass
class MemoryRow:
    """The GPU memory of one variant, in bytes."""

    cell: str | None
    """The cell of the matrix, or null in a case without one."""
    variant: str
    """The name of the variant."""
    peak: Peak | None = None
    """The peak in this run, or null if only the report has a figure."""
    fits: Literal["yes", "no", "perhaps"] | None = None
    """Whether it fits on the reporter's GPU. With `perhaps`, the tensors do, but the reserved memory may not."""
    by_kind: dict[MemoryKind, int] | None = None
    """The peak, split by the kind of memory."""
    by_module: list[MemoryShare] | None = None
    """The peak, split by kind and module."""
    gap: MemoryGap | None = None
    """How much more it needs than the reference, and for what."""
    reported: int | Literal["OOM"] | None = None
    """The peak that the report states."""
    reported_result: Result | None = None
    """The result of applying the case's limit to the report's own figures."""
    needed: int | None = None
    """A copy of `peak.needed`."""
    tensors: list[TensorGroup] = field(default_factory=list)
    """The largest groups of tensors in its gap, or in its peak if it has no gap."""


def memory_rows(variants: list[VariantRecords], run: RunSpec) -> list[MemoryRow]:
    """Return a row for each variant of a cell that has a measured or a reported peak. The first is the reference."""
    rows = [_row(variant, run) for variant in variants]
    reference = rows[0]
    invariant = next((invariant for invariant in run.invariants if invariant.spec.limits_peak_memory), None)
    for row in rows:
        if row is not reference and row.by_module and reference.by_module:
            row.gap = gap_between(row.by_module, reference.by_module)
            extra = surplus(row.tensors, reference.tensors)
            row.tensors = [group for group in extra if row.gap.by_kind.get(group.kind, 0) > 0]
        if invariant and row.reported and (row is not reference or invariant.max is not None):
            row.reported_result = _judge_reported(row, reference, invariant, None if run.other_gpu else run.gpu_memory)
    for row in rows:
        del row.tensors[_MOST_LISTED:]
    return [row for row in rows if row.peak or row.reported]


def _row(variant: VariantRecords, run: RunSpec) -> MemoryRow:
    """Return as much of a variant's row as can be read without the reference."""
    row = MemoryRow(variant.ref.cell, variant.name)
    figures = (figure for figure in run.reported if (figure.cell, figure.variant) == (row.cell, row.variant))
    row.reported = next((figure.peak_memory for figure in figures), None)
    with suppress(Inconclusive):  # The findings say what could not be read.
        row.peak = peak = peak_of(variant)
        row.needed = peak.needed
        if peak.basis != "out_of_memory" or peak.needed:
            row.fits = _fits(peak, variant)
            row.by_module = shares_at(peak, variant)
            row.by_kind = by_kind(row.by_module)
            row.tensors = tensors_at(peak, variant)
    return row


def _fits(peak: Peak, variant: VariantRecords) -> Literal["yes", "no", "perhaps"] | None:
    if variant.gpu_memory is None:
        return None
    if peak.lowest > variant.gpu_memory:
        return "no"
    most = max(peak.highest + uncounted_bytes(variant), peak.reserved or 0)
    return "yes" if most <= variant.gpu_memory and peak.basis != "out_of_memory" else "perhaps"


def _judge_reported(row: MemoryRow, reference: MemoryRow, invariant: Invariant, gpu_memory: int | None) -> Result:
    """Apply the invariant to the report's figures. A reported OOM stands for at least the memory of its GPU."""

    def reported_peak(source: MemoryRow) -> Peak:
        if isinstance(source.reported, int):
            return Peak(source.reported)
        if source.reported is None or gpu_memory is None:
            raise Inconclusive("the report has no such figure")
        return Peak(gpu_memory, "out_of_memory")

    if row is reference:
        invariant = invariant.model_copy(update={"max_ratio": None})
    with suppress(Inconclusive):
        return judge_peak(reported_peak(row), lambda: reported_peak(reference), reference.variant, invariant).result
    return "inconclusive"
