"""Where the memory went at a variant's peak, by kind, module and tensor, and what makes up its gap to the reference."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from repro.analysis.peak import Peak, along_line
from repro.protocol import records
from repro.protocol.records import MemoryKind, MemoryShare, TensorGroup
from repro.results.reader import PassRecords
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import gigabytes, listing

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
