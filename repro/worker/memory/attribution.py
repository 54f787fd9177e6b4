"""Replays the allocator's history of one step, and says what each block alive at its peak was for.

A block is known by the tensor that it backs, or else by the code that made it, or else by its lifetime.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from repro.protocol.records import Breakdown, MemoryKind, MemoryShare, TensorGroup
from repro.worker.memory.origins import Frames, Origin, Origins

_MARKER = "mark_phase"
_GATHERS = re.compile(r"all_gather|unshard(?!ed_grad)")
_REDUCES = re.compile(r"reduce_scatter|all_reduce|foreach_reduce|reduce_grad|post_backward|stash_grad")
_PACKS = re.compile(r"pack_for_fsdp")
"""Thunder's buckets, which hold parameters or gradients."""


@dataclass(frozen=True)
class Label:
    kind: MemoryKind
    module: str | None


@dataclass(frozen=True)
class Mark:
    """The start of a phase, with the storages known by name then, by address."""

    phase: str
    labels: dict[int, Label]
    tensors: dict[int, Origin] = field(default_factory=dict)
    """The shapes and dtypes of those storages."""


@dataclass(frozen=True)
class Sighting:
    """A tensor that an operator returned."""

    allocations: int
    """How many the history had by then. That tells its block from others that had the same address."""
    address: int
    origin: Origin


@dataclass(frozen=True)
class ModuleCode:
    name: str
    file: str
    lines: range


@dataclass
class _Block:
    size: int
    born: int = -1
    """As an index into the history; -1 if before it."""
    born_at: int = -1
    """As an index into the marks."""
    made_by: Frames = field(default_factory=list)
    died: int | None = None
    died_at: int | None = None
    freed_by: Frames = field(default_factory=list)
    label: Label | None = None
    seen: Origin | None = None


def attribute(
    alive: dict[int, int],
    history: list[dict[str, Any]],
    marks: list[Mark],
    code: list[ModuleCode],
    sightings: Sequence[Sighting] = (),
    origins: Origins | None = None,
) -> Breakdown:
    """`alive` has the size of each block that existed before the history, by address."""
    live = {address: _Block(size) for address, size in alive.items()}
    blocks = list(live.values())
    total, mark = sum(alive.values()), -1
    peak, allocations, unapplied = (total, -1, 0), 0, deque(sightings)
    for index, event in enumerate(history):
        frames = event.get("frames", [])
        if event["action"] == "alloc" and frames and frames[0]["name"] == _MARKER:
            mark += 1
            for address, label in marks[mark].labels.items():
                if address in live:
                    live[address].label = live[address].label or label
                    live[address].seen = live[address].seen or marks[mark].tensors.get(address)
        elif event["action"] == "alloc":
            live[event["addr"]] = _Block(event["size"], index, mark, frames)
            blocks.append(live[event["addr"]])
            total += event["size"]
            if total > peak[0]:
                peak = (total, index, mark)
        elif event["action"] == "free_requested" and (block := live.pop(event["addr"], None)):
            block.died, block.died_at, block.freed_by = index, mark, frames
            total -= block.size
        allocations += event["action"] == "alloc"
        while unapplied and unapplied[0].allocations <= allocations:
            sighting = unapplied.popleft()
            if (block := live.get(sighting.address)) and block.born >= 0:
                block.seen = block.seen or sighting.origin

    _, moment, peak_mark = peak
    sizes: Counter[Label] = Counter()
    counts: Counter[tuple[Label, Origin, int]] = Counter()
    origins = origins or Origins([])
    for block in blocks:
        if block.born <= moment and (block.died is None or block.died > moment):
            kind = _kind(block, marks)
            # A wrapper gathers in its caller's frame, which says nothing about whose parameters they are.
            module = None if kind == "gathered parameters" else _module(block.made_by, code)
            label = block.label or Label(kind, module)
            sizes[label] += block.size
            counts[label, origins.of(block.size, block.made_by, block.seen), block.size] += 1
    shares = [MemoryShare(label.kind, label.module, size) for label, size in sizes.most_common()]
    tensors = [
        TensorGroup(
            origin.shape, origin.dtype, count, count * size, label.module, origin.made_by, origin.executor, label.kind
        )
        for (label, origin, size), count in counts.items()
    ]
    return Breakdown(marks[peak_mark].phase, shares, sorted(tensors, key=lambda group: -group.bytes))


def _kind(block: _Block, marks: list[Mark]) -> MemoryKind:
    phase = marks[block.born_at].phase if block.born_at >= 0 else None
    if _passes_through(block.made_by, _GATHERS):
        return "gathered parameters"
    if _passes_through(block.made_by, _PACKS):
        gathers = phase == "forward" or _passes_through(block.freed_by, _GATHERS)
        return "gathered parameters" if gathers else "gradients"
    if phase == "backward" and _passes_through(block.made_by + block.freed_by, _REDUCES):
        return "gradients"
    if block.died is None:  # It outlives the step, and is nothing that we know: a workspace, or a leak.
        return "unattributed"
    if phase == "forward" and block.died_at != block.born_at:
        return "saved for backward"
    return "temporaries"


def _passes_through(frames: Frames, functions: re.Pattern[str]) -> bool:
    return any(functions.search(frame["name"]) for frame in frames)


def _module(frames: Frames, code: list[ModuleCode]) -> str | None:
    owners = (
        each.name for frame in frames for each in code if frame["filename"] == each.file and frame["line"] in each.lines
    )
    return next(owners, None)
