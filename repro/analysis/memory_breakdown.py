"""Where the memory went at a variant's peak, and what makes up its gap to the reference.

The tensors that a variant holds at its peak, and those of them that its reference does not hold.
"""

from collections import Counter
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
_Key = TypeVar("_Key")
_WORTH_NAMING = 0.05


@dataclass(frozen=True)
class Gap:
    size: int
    attributed: float
    """The share of it that has a kind."""
    by_kind: dict[MemoryKind, int]
    by_module: list[MemoryShare]
    """Both with the largest contribution first. One that narrows the gap is negative."""


def shares_at(peak: Peak, subject: VariantRecords) -> list[MemoryShare]:
    """They add up to the peak: what the traced step does not account for is unattributed."""
    sizes = _at_peak(peak, subject, lambda breakdown: _as_sizes(breakdown.shares))
    sizes["unattributed", None] += peak.figure - sum(sizes.values())
    return _as_shares(sizes)


def tensors_at(peak: Peak, subject: VariantRecords) -> list[TensorGroup]:
    return grouped(_at_peak(peak, subject, lambda breakdown: counted(breakdown.tensors)))


def _at_peak(
    peak: Peak, subject: VariantRecords, amounts: Callable[[records.Breakdown], Counter[_Key]]
) -> Counter[_Key]:
    """Return the amounts in the traced step of the launch that gave the peak, or extrapolate them as it was."""
    if peak.basis != "extrapolated":
        return amounts(_traced(subject.unlimited.passes["main"] if peak.needed else subject.measured, peak.rank))
    passes = sorted((launched.passes["main"] for launched in subject.shallow), key=depth)[-2:]
    lower, upper = (amounts(_traced(trained, 0)) for trained in passes)
    depths, layers = (depth(passes[0]), depth(passes[1])), subject.unit.layers or 0
    return Counter({key: round(along_line(depths, (lower[key], upper[key]), layers)) for key in lower | upper})


def by_kind(shares: list[MemoryShare]) -> dict[MemoryKind, int]:
    sizes: Counter[MemoryKind] = Counter()
    for share in shares:
        sizes[share.kind] += share.size
    return dict(sizes.most_common())


def gap_between(ours: list[MemoryShare], theirs: list[MemoryShare]) -> Gap:
    sizes = _as_sizes(ours)
    sizes.subtract(_as_sizes(theirs))
    shares, size = _as_shares(sizes), sum(sizes.values())
    kinds = by_kind(shares)
    unexplained = abs(kinds.get("unattributed", 0))
    return Gap(size, max(0.0, 1 - unexplained / abs(size)) if size else 1.0, kinds, shares)


def largest(shares: list[MemoryShare]) -> str:
    """The kinds that matter in `shares`, each with its largest module where that is most of it."""
    kinds, phrases = by_kind(shares), []
    total = sum(abs(size) for size in kinds.values())
    for kind, size in kinds.items():
        if abs(size) > _WORTH_NAMING * total:
            modules = [each for each in shares if each.kind == kind and each.module and size / 2 < each.size <= size]
            where = f" ({gigabytes(modules[0].size)} in {modules[0].module})" if modules else ""
            phrases.append(f"{kind} {gigabytes(size)}{where}")
    return listing(phrases or ["nothing"])


def _traced(trained: PassRecords, rank: int) -> records.Breakdown:
    return trained.launched.read(records.Breakdown, trained.folders[rank] / records.BREAKDOWN)


def _as_sizes(shares: list[MemoryShare]) -> _Sizes:
    return Counter({(each.kind, each.module): each.size for each in shares})


def _as_shares(sizes: _Sizes) -> list[MemoryShare]:
    return [MemoryShare(kind, module, size) for (kind, module), size in sizes.most_common() if size]


MOST_LISTED = 8
_MOST_IN_A_SENTENCE = 4
_TENSORS_WORTH_NAMING = 0.01
_ENOUGH = 0.9
"""A sentence names tensors until they make up this share of the whole."""


def counted(groups: list[TensorGroup]) -> Counter[TensorGroup]:
    """Return how many there are of each single tensor."""
    counts: Counter[TensorGroup] = Counter()
    for group in groups:
        counts[replace(group, count=1, bytes=group.bytes // max(1, group.count))] += group.count
    return counts


def grouped(counts: Counter[TensorGroup]) -> list[TensorGroup]:
    """Undo `counted`, with the largest group first."""
    groups = [replace(one, count=count, bytes=count * one.bytes) for one, count in counts.items() if count > 0]
    return sorted(groups, key=lambda group: -group.bytes)


def surplus(ours: list[TensorGroup], theirs: list[TensorGroup]) -> list[TensorGroup]:
    """Return our tensors that have no counterpart among theirs.

    Two compilers name the origin of one tensor differently, so counterparts need only agree in kind, dtype and size.
    """
    our_counts, their_counts = counted(ours), counted(theirs)
    spare: Counter[tuple[MemoryKind, str | None, int]] = Counter()
    for one, count in (their_counts - our_counts).items():
        spare[one.kind, one.dtype, one.bytes] += count
    alike: dict[tuple[MemoryKind, str | None, int], Counter[TensorGroup]] = {}
    for one, count in (our_counts - their_counts).items():
        alike.setdefault((one.kind, one.dtype, one.bytes), Counter())[one] = count
    extra: Counter[TensorGroup] = Counter()
    for key, counts in alike.items():
        extra.update({_one_of(list(counts)): counts.total() - spare[key]} if spare[key] else counts)
    return grouped(extra)


def _one_of(candidates: list[TensorGroup]) -> TensorGroup:
    """The records cannot tell which of several like tensors is the extra one, so it is given all of their origins."""

    def either(names: list[str | None]) -> str | None:
        return " or ".join(dict.fromkeys(filter(None, names))) or None

    shapes = {one.shape for one in candidates}
    return replace(
        candidates[0],
        shape=shapes.pop() if len(shapes) == 1 else None,
        module=either([one.module for one in candidates]),
        made_by=either([one.made_by for one in candidates]),
        executor=either([one.executor for one in candidates]),
    )


def sentence_about(groups: list[TensorGroup], whole_bytes: int) -> str:
    """Return a sentence, with a space before it, on the largest of the groups. It is empty if none is known."""
    named: list[TensorGroup] = []
    known = [group for group in groups if group.dtype and group.bytes >= _TENSORS_WORTH_NAMING * whole_bytes]
    for group in known[:_MOST_IN_A_SENTENCE]:
        if sum(earlier.bytes for earlier in named) < _ENOUGH * whole_bytes:
            named.append(group)
    return f" The largest tensors in it: {'; '.join(map(_phrase, named))}." if named else ""


def _phrase(group: TensorGroup) -> str:
    shape = "" if group.shape is None else f" {list(group.shape)}"
    details = [group.kind, f"in {group.module}"] if group.module else [group.kind]
    maker = f", made by {group.made_by}" if group.made_by else ""
    executor = f" on the executor {group.executor}" if group.executor not in (None, "eager") else ""
    return f"{group.count} x {group.dtype}{shape} ({gigabytes(group.bytes)}, {' '.join(details)}){maker}{executor}"
