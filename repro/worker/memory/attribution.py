"""Replays the CUDA allocator's history of one step, and says what each block that is live at its peak was for.

A block is classified by the tensor that it backs if that is known, or else by the functions in the stack that
allocated it, or else by its lifetime. This module does not import torch.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from repro.protocol.records import Breakdown, MemoryKind, MemoryShare, TensorGroup
from repro.worker.memory.origins import OriginFinder, StackFrames, TensorOrigin

_MARKER = "mark_phase"
"""The name of the function that allocates one byte at the start of each phase."""
_GATHERS = re.compile(r"all_gather|unshard(?!ed_grad)")
_REDUCES = re.compile(r"reduce_scatter|all_reduce|foreach_reduce|reduce_grad|post_backward|stash_grad")
_PACKS = re.compile(r"pack_for_fsdp")
"""Matches the function that fills Thunder's buckets, which hold either parameters or gradients."""


@dataclass(frozen=True)
class BlockLabel:
    """What a block is used for, and which module it belongs to."""

    kind: MemoryKind
    module: str | None


@dataclass(frozen=True)
class PhaseMark:
    """The start of a phase, with the labels of the storages whose purpose is known at that moment, by address."""

    phase: str
    labels: dict[int, BlockLabel]
    tensors: dict[int, TensorOrigin] = field(default_factory=dict)
    """The shapes and dtypes of those storages."""


@dataclass(frozen=True)
class ReturnedTensor:
    """A tensor that an operator returned."""

    allocations: int
    """The number of allocations in the history by then, which tells its block from others at the same address."""
    address: int
    origin: TensorOrigin


@dataclass(frozen=True)
class ModuleCode:
    """The source lines of one module class, by which a stack frame is attributed to that class."""

    name: str
    file: str
    lines: range


@dataclass
class _MemoryBlock:
    """One allocation, from when it was made until it was freed."""

    size: int
    allocated_at: int = -1
    """The index of the allocating event in the history, or -1 if the block is older than the history."""
    allocated_in: int = -1
    """The index of the mark of the phase in which the block was allocated."""
    made_by: StackFrames = field(default_factory=list)
    freed_at: int | None = None
    freed_in: int | None = None
    freed_by: StackFrames = field(default_factory=list)
    label: BlockLabel | None = None
    seen: TensorOrigin | None = None


def attribute(
    existing: dict[int, int],
    history: list[dict[str, Any]],
    marks: list[PhaseMark],
    code: list[ModuleCode],
    returned: Sequence[ReturnedTensor] = (),
    origins: OriginFinder | None = None,
) -> Breakdown:
    """Return what the memory was used for at the peak of the history.

    `existing` has the size of each block that was allocated before the history began, by address.
    """
    blocks, peak_event, peak_mark = _replay(existing, history, marks, returned)
    sizes: Counter[BlockLabel] = Counter()
    counts: Counter[tuple[BlockLabel, TensorOrigin, int]] = Counter()
    origins = origins or OriginFinder([])
    for block in blocks:
        if block.allocated_at <= peak_event and (block.freed_at is None or block.freed_at > peak_event):
            kind = _kind(block, marks)
            # A wrapper gathers in its caller's frame, which says nothing about whose parameters they are.
            module = None if kind == "gathered parameters" else _module(block.made_by, code)
            label = block.label or BlockLabel(kind, module)
            sizes[label] += block.size
            counts[label, origins.of(block.size, block.made_by, block.seen), block.size] += 1
    shares = [MemoryShare(label.kind, label.module, size) for label, size in sizes.most_common()]
    tensors = [
        TensorGroup(**asdict(origin), **asdict(label), count=count, bytes=count * size)
        for (label, origin, size), count in counts.items()
    ]
    return Breakdown(marks[peak_mark].phase, shares, sorted(tensors, key=lambda group: -group.bytes))


def _replay(
    existing: dict[int, int], history: list[dict[str, Any]], marks: list[PhaseMark], returned: Sequence[ReturnedTensor]
) -> tuple[list[_MemoryBlock], int, int]:
    """Return every block with its lifetime, and the indices of the event and the mark at which the peak came."""
    live = {address: _MemoryBlock(size) for address, size in existing.items()}
    blocks = list(live.values())
    total, mark = sum(existing.values()), -1
    peak_bytes, peak_event, peak_mark = total, -1, 0
    allocations, unmatched = 0, deque(returned)
    for index, event in enumerate(history):
        frames = event.get("frames", [])
        if event["action"] == "alloc" and frames and frames[0]["name"] == _MARKER:
            mark += 1
            for address, label in marks[mark].labels.items():
                if address in live:
                    live[address].label = live[address].label or label
                    live[address].seen = live[address].seen or marks[mark].tensors.get(address)
        elif event["action"] == "alloc":
            live[event["addr"]] = _MemoryBlock(event["size"], index, mark, frames)
            blocks.append(live[event["addr"]])
            total += event["size"]
            if total > peak_bytes:
                peak_bytes, peak_event, peak_mark = total, index, mark
        elif event["action"] == "free_requested" and (block := live.pop(event["addr"], None)):
            block.freed_at, block.freed_in, block.freed_by = index, mark, frames
            total -= block.size
        allocations += event["action"] == "alloc"
        while unmatched and unmatched[0].allocations <= allocations:
            tensor = unmatched.popleft()
            if (block := live.get(tensor.address)) and block.allocated_at >= 0:
                block.seen = block.seen or tensor.origin
    return blocks, peak_event, peak_mark


def _kind(block: _MemoryBlock, marks: list[PhaseMark]) -> MemoryKind:
    """Classify a block that has no label, by its stacks and its lifetime."""
    phase = marks[block.allocated_in].phase if block.allocated_in >= 0 else None
    if _passes_through(block.made_by, _GATHERS):
        return "gathered parameters"
    if _passes_through(block.made_by, _PACKS):
        gathers = phase == "forward" or _passes_through(block.freed_by, _GATHERS)
        return "gathered parameters" if gathers else "gradients"
    if phase == "backward" and _passes_through(block.made_by + block.freed_by, _REDUCES):
        return "gradients"
    if block.freed_at is None:  # It outlives the step, and is nothing that we know: a workspace, or a leak.
        return "unattributed"
    if phase == "forward" and block.freed_in != block.allocated_in:
        return "saved for backward"
    return "temporaries"


def _passes_through(frames: StackFrames, functions: re.Pattern[str]) -> bool:
    return any(functions.search(frame["name"]) for frame in frames)


def _module(frames: StackFrames, code: list[ModuleCode]) -> str | None:
    """Return the innermost of the model's classes whose code is in the stack."""
    for frame in frames:
        for module in code:
            if frame["filename"] == module.file and frame["line"] in module.lines:
                return module.name
    return None
