"""Finds which tensor a block of memory backs, and what produced it. The allocator's history has only sizes and
stacks.

Eager operators are observed as they return. For compiled code the source is read: Inductor allocates on a line that
spells out the shape and the dtype, and a line of a Thunder trace names the region whose outputs it produces.
"""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

StackFrames = list[dict[str, Any]]
"""A Python stack from the allocator's history, with the innermost frame first."""

_INDUCTOR_ALLOCATION = re.compile(r"(\w+) = empty_strided_cuda\(\((.*?)\), \(.*\), torch\.(\w+)\)")
_INDUCTOR_KERNEL = re.compile(r"\b(triton_\w+?)(?:_\d+)?\.run\(|\b(extern_kernels\.\w+)\(")
_THUNDER_CALL = re.compile(r"(.+?) = (?:\w+\.)*(\w+)\(")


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


class OriginFinder:
    """Finds the origins of the blocks of one traced step."""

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
