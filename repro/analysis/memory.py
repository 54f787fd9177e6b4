"""The verdict's memory table: each variant's peak beside the reported one, and where the memory went.

After the steps that give the peak, the worker traces one more step and attributes every allocation at its peak to a
kind, a module and a tensor. This module splits the peak in that way, and subtracts the reference's to explain a gap.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from repro.analysis.peak import Peak, along_line, judge_peak, peak_of, uncounted_bytes
from repro.case.invariants import Invariant
from repro.protocol import records
from repro.protocol.records import MemoryKind, MemoryShare, TensorGroup
from repro.results.finding import Inconclusive, Result
from repro.results.reader import PassRecords
from repro.results.run_spec import RunSpec
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import gigabytes, listing

_MOST_LISTED = 8
_Sizes = Counter[tuple[MemoryKind, str | None]]
"""Bytes by kind and module."""
_Key = TypeVar("_Key")
_KINDS_WORTH_NAMING = 0.05
"""A sentence names the kinds of memory that make up more than this share of the whole."""
_TENSORS_WORTH_NAMING = 0.01
"""A sentence names no group of tensors that makes up less than this share of the whole."""
_ENOUGH = 0.9
"""A sentence names tensors until they make up this share of the whole."""
_MOST_IN_A_SENTENCE = 4


@dataclass(frozen=True)
class MemoryGap:
    """The difference between a variant's peak and the reference's, in bytes."""

    size: int
    """The whole difference, which is negative if the variant needs less."""
    attributed: float
    """The share of the difference whose kind is known."""
    by_kind: dict[MemoryKind, int]
    """The difference by kind, largest first. A kind that narrows the gap is negative."""
    by_module: list[MemoryShare]
    """The difference by kind and module, in the same way."""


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


def shares_at(peak: Peak, variant: VariantRecords) -> list[MemoryShare]:
    """Split a peak by kind and module. What the traced step does not account for is unattributed."""
    sizes = _at_peak(peak, variant, lambda breakdown: _as_sizes(breakdown.shares))
    sizes["unattributed", None] += peak.value - sum(sizes.values())
    return _as_shares(sizes)


def tensors_at(peak: Peak, variant: VariantRecords) -> list[TensorGroup]:
    """Return the tensors that are alive at a peak, with the largest group first."""
    return _grouped(_at_peak(peak, variant, lambda breakdown: _counted(breakdown.tensors)))


def _at_peak(
    peak: Peak, variant: VariantRecords, amounts: Callable[[records.Breakdown], Counter[_Key]]
) -> Counter[_Key]:
    """Return the amounts in the traced step of the launch that gave the peak, extrapolated if the peak was."""

    def traced(profile: PassRecords, rank: int) -> Counter[_Key]:
        return amounts(profile.parent.read(records.Breakdown, profile.folders[rank] / records.BREAKDOWN))

    if peak.basis != "extrapolated":
        return traced(variant.unlimited.main if peak.needed else variant.profile, peak.rank)
    shallower, deeper = sorted((launch.main for launch in variant.shallow), key=depth)[-2:]
    lower, upper = traced(shallower, 0), traced(deeper, 0)
    depths, layers = (depth(shallower), depth(deeper)), variant.ref.layers or 0
    return Counter({key: round(along_line(depths, (lower[key], upper[key]), layers)) for key in lower | upper})


def by_kind(shares: list[MemoryShare]) -> dict[MemoryKind, int]:
    """Add up the shares of each kind, and return the largest first."""
    sizes: Counter[MemoryKind] = Counter()
    for share in shares:
        sizes[share.kind] += share.size
    return dict(sizes.most_common())


def gap_between(variant: list[MemoryShare], reference: list[MemoryShare]) -> MemoryGap:
    """Subtract the reference's shares from the variant's."""
    sizes = _as_sizes(variant)
    sizes.subtract(_as_sizes(reference))
    shares, size = _as_shares(sizes), sum(sizes.values())
    kinds = by_kind(shares)
    unexplained = abs(kinds.get("unattributed", 0))
    return MemoryGap(size, max(0.0, 1 - unexplained / abs(size)) if size else 1.0, kinds, shares)


def describe_shares(shares: list[MemoryShare]) -> str:
    """Return a phrase that lists the kinds that matter, each with its largest module if that holds most of it."""
    kinds, phrases = by_kind(shares), []
    total = sum(abs(size) for size in kinds.values())
    for kind, size in kinds.items():
        if abs(size) > _KINDS_WORTH_NAMING * total:
            main = [share for share in shares if share.kind == kind and share.module and size / 2 < share.size <= size]
            where = f" ({gigabytes(main[0].size)} in {main[0].module})" if main else ""
            phrases.append(f"{kind} {gigabytes(size)}{where}")
    return listing(phrases or ["nothing"])


def _as_sizes(shares: list[MemoryShare]) -> _Sizes:
    return Counter({(share.kind, share.module): share.size for share in shares})


def _as_shares(sizes: _Sizes) -> list[MemoryShare]:
    return [MemoryShare(kind, module, size) for (kind, module), size in sizes.most_common() if size]


def _counted(groups: list[TensorGroup]) -> Counter[TensorGroup]:
    """Return how many there are of each single tensor, which is represented as a group of one."""
    counts: Counter[TensorGroup] = Counter()
    for group in groups:
        counts[replace(group, count=1, bytes=group.bytes // max(1, group.count))] += group.count
    return counts


def _grouped(counts: Counter[TensorGroup]) -> list[TensorGroup]:
    """Undo `_counted`, and return the largest group first."""
    groups = [replace(tensor, count=count, bytes=count * tensor.bytes) for tensor, count in counts.items() if count > 0]
    return sorted(groups, key=lambda group: -group.bytes)


def surplus(variant: list[TensorGroup], reference: list[TensorGroup]) -> list[TensorGroup]:
    """Return the variant's tensors that have no counterpart among the reference's.

    Two compilers name the origin of one tensor differently, so counterparts need only agree in kind, dtype and size.
    """
    variant_counts, reference_counts = _counted(variant), _counted(reference)
    spare: Counter[tuple[MemoryKind, str | None, int]] = Counter()
    for tensor, count in (reference_counts - variant_counts).items():
        spare[tensor.kind, tensor.dtype, tensor.bytes] += count
    alike: dict[tuple[MemoryKind, str | None, int], Counter[TensorGroup]] = defaultdict(Counter)
    for tensor, count in (variant_counts - reference_counts).items():
        alike[tensor.kind, tensor.dtype, tensor.bytes][tensor] = count
    extra: Counter[TensorGroup] = Counter()
    for key, counts in alike.items():
        extra.update({_any_of(list(counts)): counts.total() - spare[key]} if spare[key] else counts)
    return _grouped(extra)


def _any_of(candidates: list[TensorGroup]) -> TensorGroup:
    """Return a tensor with the origins of all candidates, because the records cannot tell which is the extra one."""

    def either(names: list[str | None]) -> str | None:
        return " or ".join(dict.fromkeys(filter(None, names))) or None

    shapes = {tensor.shape for tensor in candidates}
    return replace(
        candidates[0],
        shape=shapes.pop() if len(shapes) == 1 else None,
        module=either([tensor.module for tensor in candidates]),
        made_by=either([tensor.made_by for tensor in candidates]),
        executor=either([tensor.executor for tensor in candidates]),
    )


def sentence_about(groups: list[TensorGroup], whole_bytes: int) -> str:
    """Return a sentence, with a space before it, on the largest of the groups. It is empty if none is known."""
    named: list[TensorGroup] = []
    known = [group for group in groups if group.dtype and group.bytes >= _TENSORS_WORTH_NAMING * whole_bytes]
    for group in known[:_MOST_IN_A_SENTENCE]:
        if sum(earlier.bytes for earlier in named) < _ENOUGH * whole_bytes:
            named.append(group)
    return f" The largest tensors in it: {'; '.join(map(_describe_group, named))}." if named else ""


def _describe_group(group: TensorGroup) -> str:
    shape = "" if group.shape is None else f" {list(group.shape)}"
    module = f" in {group.module}" if group.module else ""
    maker = f", made by {group.made_by}" if group.made_by else ""
    executor = f" on the executor {group.executor}" if group.executor not in (None, "eager") else ""
    return f"{group.count} x {group.dtype}{shape} ({gigabytes(group.bytes)}, {group.kind}{module}){maker}{executor}"
