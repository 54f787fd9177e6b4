"""Replays the CUDA allocator's history of one step, and says what each block that is live at its peak was for.

A block is classified by the tensor that it backs if that is known, or else by the functions in the stack that
allocated it, or else by its lifetime. This module does not import torch.
"""

import linecache
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

from repro.protocol.records import Breakdown, MemoryKind, MemoryShare, TensorGroup

StackFrames = list[dict[str, Any]]
"""A Python stack from the allocator's history, with the innermost frame first."""

_INDUCTOR_ALLOCATION = re.compile(r"(\w+) = empty_strided_cuda\(\((.*?)\), \(.*\), torch\.(\w+)\)")
_INDUCTOR_KERNEL = re.compile(r"\b(triton_\w+?)(?:_\d+)?\.run\(|\b(extern_kernels\.\w+)\(")
_THUNDER_CALL = re.compile(r"(.+?) = (?:\w+\.)*(\w+)\(")

_MARKER = "mark_phase"
"""The name of the function that allocates one byte at the start of each phase."""
_GATHERS = re.compile(r"all_gather|unshard(?!ed_grad)")
_REDUCES = re.compile(r"reduce_scatter|all_reduce|foreach_reduce|reduce_grad|post_backward|stash_grad")
_PACKS = re.compile(r"pack_for_fsdp")
"""Matches the function that fills Thunder's buckets, which hold either parameters or gradients."""


@dataclass(frozen=True)
class TensorOrigin:
    """What is known of the tensor that a block backs. The fields are those of `TensorGroup`."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    made_by: str | None = None
    executor: str | None = None


@dataclass(frozen=True)
class TraceOutput:
    """A tensor that one call in a Thunder trace returns."""

    function: str
    variable: str
    size: int
    origin: TensorOrigin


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


class OriginFinder:
    """Finds which tensor a block backs, and what produced it. The allocator's history has only sizes and stacks.

    Eager operators are observed as they return. For compiled code the source is read: Inductor allocates on a line
    that spells out the shape and the dtype, and a line of a Thunder trace names the region whose outputs it produces.
    """

    def __init__(self, trace_outputs: list[TraceOutput]) -> None:
        self._outputs: dict[tuple[str, str, int], TensorOrigin] = {
            (output.function, output.variable, output.size): output.origin for output in trace_outputs
        }

    def of(self, size: int, frames: StackFrames, seen: TensorOrigin | None) -> TensorOrigin:
        """Return a block's origin. `seen` is what was observed of it, if an eager operator returned it."""
        places = [(frame["filename"], frame["line"]) for frame in frames]
        inductor = next(filter(None, (_in_inductor_code(*place) for place in places)), None)
        thunder = next(filter(None, (self._in_thunder_trace(*place, size) for place in places)), None)
        if thunder:
            return thunder
        if seen and inductor:  # Inductor called an operator that it has no kernel for.
            return replace(seen, executor="inductor")
        return seen or inductor or TensorOrigin()

    def _in_thunder_trace(self, file: str, line: int, size: int) -> TensorOrigin | None:
        """Return the origin of a block of this size, if the line is a call in a Thunder trace that returns one."""
        call = _THUNDER_CALL.match(linecache.getline(file, line).strip()) if file.startswith("thunder.") else None
        keys = [(call[2], variable, size) for variable in re.findall(r"\w+", call[1])] if call else []
        origins = list(dict.fromkeys(self._outputs[key] for key in keys if key in self._outputs))
        if not origins:
            return None
        shapes, dtypes = {origin.shape for origin in origins}, {origin.dtype for origin in origins}
        if len(dtypes) > 1:  # The call has outputs of one size and several dtypes.
            return replace(origins[0], shape=None, dtype=None)
        return origins[0] if len(shapes) == 1 else replace(origins[0], shape=None)


@cache
def _in_inductor_code(file: str, line: int) -> TensorOrigin | None:
    """Return the origin of a block that this line allocates, if the file is code that Inductor generated."""
    lines = linecache.getlines(file)
    if line > len(lines) or not any(text.startswith("empty_strided_cuda = ") for text in lines[:80]):
        return None
    allocation = _INDUCTOR_ALLOCATION.search(lines[line - 1])
    if allocation is None:
        return TensorOrigin(executor="inductor")
    buffer, sizes, dtype = allocation[1], re.findall(r"[^, ][^,]*", allocation[2]), allocation[3]
    shape = tuple(map(int, sizes)) if all(size.isdigit() for size in sizes) else None
    return TensorOrigin(shape, dtype, _first_kernel_given(buffer, lines[line:]), "inductor")


def _first_kernel_given(buffer: str, lines: list[str]) -> str | None:
    """Return the kernel that fills a new buffer. Inductor may reuse the buffer later for another tensor of its size."""
    mention = re.compile(rf"\b{buffer}\b")
    kernels = (_INDUCTOR_KERNEL.search(text) for text in lines if mention.search(text))
    kernel = next(filter(None, kernels), None)
    return (kernel[1] or kernel[2]) if kernel else None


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
