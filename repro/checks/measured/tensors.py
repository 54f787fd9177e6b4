"""The tensors that a variant holds at its peak, and those of them that its reference does not hold."""

from collections import Counter
from dataclasses import replace

from repro.base.text import gigabytes
from repro.contract.records import MemoryKind, Tensors

MOST_LISTED = 8
_MOST_IN_A_SENTENCE = 4
_WORTH_NAMING = 0.01
_ENOUGH = 0.9
"""A sentence names tensors until they make up this share of the whole."""


def counted(groups: list[Tensors]) -> Counter[Tensors]:
    """Return how many there are of each single tensor."""
    counts: Counter[Tensors] = Counter()
    for group in groups:
        counts[replace(group, count=1, bytes=group.bytes // max(1, group.count))] += group.count
    return counts


def grouped(counts: Counter[Tensors]) -> list[Tensors]:
    """Undo `counted`, with the largest group first."""
    groups = [replace(one, count=count, bytes=count * one.bytes) for one, count in counts.items() if count > 0]
    return sorted(groups, key=lambda group: -group.bytes)


def surplus(ours: list[Tensors], theirs: list[Tensors]) -> list[Tensors]:
    """Return our tensors that have no counterpart among theirs.

    Two compilers name the origin of one tensor differently, so counterparts need only agree in kind, dtype and size.
    """
    our_counts, their_counts = counted(ours), counted(theirs)
    spare: Counter[tuple[MemoryKind, str | None, int]] = Counter()
    for one, count in (their_counts - our_counts).items():
        spare[one.kind, one.dtype, one.bytes] += count
    alike: dict[tuple[MemoryKind, str | None, int], Counter[Tensors]] = {}
    for one, count in (our_counts - their_counts).items():
        alike.setdefault((one.kind, one.dtype, one.bytes), Counter())[one] = count
    extra: Counter[Tensors] = Counter()
    for key, counts in alike.items():
        extra.update({_one_of(list(counts)): counts.total() - spare[key]} if spare[key] else counts)
    return grouped(extra)


def _one_of(candidates: list[Tensors]) -> Tensors:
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


def sentence_about(groups: list[Tensors], whole_bytes: int) -> str:
    """Return a sentence, with a space before it, on the largest of the groups. It is empty if none is known."""
    named: list[Tensors] = []
    known = [group for group in groups if group.dtype and group.bytes >= _WORTH_NAMING * whole_bytes]
    for group in known[:_MOST_IN_A_SENTENCE]:
        if sum(earlier.bytes for earlier in named) < _ENOUGH * whole_bytes:
            named.append(group)
    return f" The largest tensors in it: {'; '.join(map(_phrase, named))}." if named else ""


def _phrase(group: Tensors) -> str:
    shape = "" if group.shape is None else f" {list(group.shape)}"
    details = [group.kind, f"in {group.module}"] if group.module else [group.kind]
    maker = f", made by {group.made_by}" if group.made_by else ""
    executor = f" on the executor {group.executor}" if group.executor not in (None, "eager") else ""
    return f"{group.count} x {group.dtype}{shape} ({gigabytes(group.bytes)}, {' '.join(details)}){maker}{executor}"
