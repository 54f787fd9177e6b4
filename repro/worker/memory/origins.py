"""Says which tensor a block of memory backs, and what made it. The allocator's history has only sizes and stacks.

Eager operators are seen as they return. Compiled code is read: Inductor's allocates on a line that spells out the
shape and the dtype, and a line of Thunder's trace names the region whose outputs it makes.
"""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

Frames = list[dict[str, Any]]
"""A Python stack, innermost first."""

_INDUCTOR_ALLOCATION = re.compile(r"(\w+) = empty_strided_cuda\(\((.*?)\), \(.*\), torch\.(\w+)\)")
_INDUCTOR_KERNEL = re.compile(r"\b(triton_\w+?)(?:_\d+)?\.run\(|\b(extern_kernels\.\w+)\(")
_THUNDER_CALL = re.compile(r"(.+?) = (?:\w+\.)*(\w+)\(")


@dataclass(frozen=True)
class Origin:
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
    origin: Origin


class Origins:
    """Finds the origins of the blocks of one traced step."""

    def __init__(self, trace_outputs: list[TraceOutput]) -> None:
        self._outputs: dict[tuple[str, str, int], Origin] = {
            (output.function, output.variable, output.size): output.origin for output in trace_outputs
        }

    def of(self, size: int, frames: Frames, seen: Origin | None) -> Origin:
        """`seen` is what the operator that returned the block showed of it, if one did."""
        places = [(frame["filename"], frame["line"]) for frame in frames]
        inductor = next(filter(None, (_in_inductor_code(*place) for place in places)), None)
        thunder = next(filter(None, (self._in_thunder_trace(*place, size) for place in places)), None)
        if thunder:
            return thunder
        if seen and inductor:  # Inductor called an operator that it has no kernel for.
            return replace(seen, executor="inductor")
        return seen or inductor or Origin()

    def _in_thunder_trace(self, file: str, line: int, size: int) -> Origin | None:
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
def _in_inductor_code(file: str, line: int) -> Origin | None:
    lines = linecache.getlines(file)
    if line > len(lines) or not any(text.startswith("empty_strided_cuda = ") for text in lines[:80]):
        return None
    allocation = _INDUCTOR_ALLOCATION.search(lines[line - 1])
    if allocation is None:
        return Origin(executor="inductor")
    buffer, sizes, dtype = allocation[1], re.findall(r"[^, ][^,]*", allocation[2]), allocation[3]
    shape = tuple(map(int, sizes)) if all(size.isdigit() for size in sizes) else None
    return Origin(shape, dtype, _first_kernel_given(buffer, lines[line:]), "inductor")


def _first_kernel_given(buffer: str, lines: list[str]) -> str | None:
    """Return the kernel that fills a new buffer. Inductor may reuse the buffer later for another tensor of its size."""
    mention = re.compile(rf"\b{buffer}\b")
    kernels = (_INDUCTOR_KERNEL.search(text) for text in lines if mention.search(text))
    kernel = next(filter(None, kernels), None)
    return (kernel[1] or kernel[2]) if kernel else None
