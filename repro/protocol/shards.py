"""Describes which elements of a tensor one rank holds, and does all the arithmetic on that.

The logical index of an element is its position in the whole, unsharded tensor in row-major order. A shard is recorded
as one contiguous range of logical indices. If it has holes, as a shard of columns does, they are recorded as zeros, so
the shards of a tensor always add up to it. Only this module relies on that directly: other code asks a `ShardSpec` for
indices and slices, and never computes with its offset, count or stride.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, product
from typing import Any, Literal

Shape = tuple[int, ...]
Layout = Literal["whole", "flat", "rows", "dtensor", "blocks"]
"""How a rank stores its part: all of it, a 1-D slice (FSDP1), padded rows (Thunder), or a DTensor's rows or blocks."""
Runs = tuple[tuple[int, int], ...]
"""The indices that a rank holds along one dimension, as the start and the end of each run, in their local order."""
Block = tuple[slice, ...]


@dataclass(frozen=True)
class Split:
    """How one dimension of a device mesh divides a DTensor, which is as `torch.chunk` does."""

    dim: int
    """The dimension of the tensor."""
    shard_rank: int
    shard_count: int
    pieces: int = 1
    """A strided shard cuts the dimension into this many pieces first, and has its share of each."""


@dataclass(frozen=True)
class ShardLocation:
    """Where a parallel strategy has put a rank's local tensor within the whole one."""

    layout: Layout
    replica: int
    """The number of the copy of the model that this rank holds a part of."""
    offset: int = 0
    """The logical index of the first local element. It may lie past the end, if the rank holds only padding."""
    runs: tuple[Runs, ...] = ()
    """In the layout `blocks`, what the rank holds along each dimension."""

    @classmethod
    def in_dtensor(cls, replica: int, shape: Sequence[int], splits: Sequence[Split]) -> ShardLocation:
        """Locate one shard of a DTensor of this whole shape. `splits` are in the order of the mesh's dimensions."""
        runs = tuple(
            _as_runs(_held_indices(size, [split for split in splits if split.dim == dim]))
            for dim, size in enumerate(shape)
        )
        rows = runs[0] if runs else ((0, 1),)
        offset = min((start for start, _ in rows), default=math.prod(shape[:1])) * math.prod(shape[1:])
        has_whole_rows = all(held == ((0, size),) for held, size in zip(runs[1:], shape[1:], strict=True))
        if has_whole_rows and len(rows) <= 1:
            return cls("dtensor", replica, offset)
        return cls("blocks", replica, offset, runs)

    @classmethod
    def in_padded_rows(cls, replica: int, local_shape: Sequence[int], shard_rank: int) -> ShardLocation:
        """Locate one of several blocks of rows that padding has given the same local shape."""
        return cls("rows", replica, shard_rank * math.prod(local_shape))


@dataclass(frozen=True)
class ShardSpec:
    """The part of a tensor that one rank holds: `count` elements from the logical index `offset`.

    Local elements past `count` are padding. Of a large tensor only a sample is recorded, which consists of the
    elements whose logical index is a multiple of `stride`, so that it is the same however the tensor is sharded.
    """

    name: str
    shape: Shape
    """The shape of the whole tensor."""
    dtype: str
    layout: Layout
    local_shape: Shape
    replica: int
    offset: int
    count: int
    stride: int
    runs: tuple[Runs, ...] = ()
    """In the layout `blocks`, what the rank holds along each dimension. `count` then spans the rows that it touches."""

    @classmethod
    def at(
        cls, location: ShardLocation, name: str, shape: Shape, dtype: str, local_shape: Shape, sample_limit: int
    ) -> ShardSpec:
        """Describe the local tensor at `location`, with a sample of at most `sample_limit` elements of the whole."""
        elements = math.prod(shape)
        offset = min(location.offset, elements)
        count = min(math.prod(local_shape), elements - offset)
        if location.runs:
            count = max((end * math.prod(shape[1:]) for _, end in location.runs[0]), default=offset) - offset
        stride, layout = sample_stride(elements, sample_limit), location.layout
        return cls(name, shape, dtype, layout, local_shape, location.replica, offset, count, stride, location.runs)

    @property
    def held_shape(self) -> Shape:
        """In the layout `blocks`, the shape that the local tensor must have."""
        return tuple(sum(end - start for start, end in runs) for runs in self.runs)

    @property
    def held_elements(self) -> int:
        """The number of elements of the tensor that the rank holds."""
        return math.prod(self.held_shape) if self.runs else self.count

    @property
    def spanned_shape(self) -> Shape:
        """In the layout `blocks`, the shape of the whole rows that `indices` span."""
        return (self.count // max(1, math.prod(self.shape[1:])), *self.shape[1:])

    def blocks(self) -> Iterator[tuple[Block, Block]]:
        """In the layout `blocks`, yield where each block lies in those rows, and where in the local tensor."""
        by_dim = []
        for dim, runs in enumerate(self.runs):
            first = 0 if dim else self.offset // max(1, math.prod(self.shape[1:]))
            ends = accumulate(end - start for start, end in runs)
            by_dim.append(
                [
                    (slice(start - first, end - first), slice(local_end - (end - start), local_end))
                    for (start, end), local_end in zip(runs, ends, strict=True)
                ]
            )
        for block in product(*by_dim):
            yield tuple(spanned for spanned, _ in block), tuple(local for _, local in block)

    @property
    def indices(self) -> range:
        """The logical indices of this shard's elements, and of any holes between them."""
        return range(self.offset, self.offset + self.count)

    @property
    def logical_slice(self) -> slice:
        """The slice that selects this shard's elements from the flattened whole tensor."""
        return slice(self.offset, self.offset + self.count)

    @property
    def local_slice(self) -> slice:
        """The slice that selects this shard's elements from the flattened local tensor, without the padding."""
        return slice(self.count)

    @property
    def is_sampled(self) -> bool:
        """Whether only a sample of the tensor's elements is recorded."""
        return self.stride > 1

    @property
    def sample_size(self) -> int:
        """The number of elements in the sample of the whole tensor."""
        return _divide_up(math.prod(self.shape), self.stride)

    @property
    def recorded(self) -> range:
        """The logical indices of this shard's elements that are in the sample."""
        return range(_divide_up(self.offset, self.stride) * self.stride, self.offset + self.count, self.stride)

    @property
    def recorded_slice(self) -> slice:
        """The slice that selects the elements in the sample from the flattened local tensor."""
        return slice(self.recorded.start - self.offset, self.count, self.stride)

    @property
    def place_in_sample(self) -> slice:
        """The slice of the whole tensor's sample that this shard's recorded elements fill."""
        first = self.recorded.start // self.stride
        return slice(first, first + len(self.recorded))

    def add_to_sample(self, sample: Any, recorded: Any) -> None:
        """Add this shard's recorded values to the array of the whole sample. What does not fit in it is cut off."""
        place = sample[self.place_in_sample][: len(recorded)]
        place += recorded[: len(place)]

    @staticmethod
    def tiling_defect(shards: Sequence[ShardSpec]) -> str | None:
        """Return why the shards of one replica do not make up their tensor exactly, or None if they do.

        The text is a predicate that follows the tensor's name in a message.
        """
        if any(shard.runs for shard in shards):
            return _defect_of_blocks(shards)
        shape, covered = shards[0].shape, 0
        for shard in sorted(shards, key=lambda shard: shard.offset):
            if shard.count and shard.offset != covered:
                problem = "overlap" if shard.offset < covered else "leave a gap"
                return f"has shards that {problem} at element {covered}"
            covered += shard.count
        if covered != math.prod(shape):
            return f"has shards that hold {covered} of its {math.prod(shape)} elements"
        # Padding the rows to a multiple of the shard count adds fewer rows than there are shards.
        padding = sum(math.prod(shard.local_shape) - shard.count for shard in shards)
        if padding and padding >= len(shards) * math.prod(shape[1:]):
            return f"has shards that hold {padding} elements too many"
        return None


def _held_indices(size: int, splits: list[Split]) -> Sequence[int]:
    """Return the indices along one dimension that are left to a rank by these splits."""
    indices: Sequence[int] = range(size)
    for position, split in enumerate(splits):
        later = splits[position + 1 :]
        if later and split.pieces == math.prod(other.shard_count for other in later):
            # This is how FSDP2 says that it has split what tensor parallelism had split before it.
            inner = [indices[index] for index in _held_indices(len(indices), later)]
            return _chunk(inner, split.shard_rank, split.shard_count)
        pieces = (_chunk(indices, piece, split.pieces) for piece in range(split.pieces))
        shares = [_chunk(piece, split.shard_rank, split.shard_count) for piece in pieces]
        indices = [index for share in shares for index in share] if shares[1:] else shares[0]
    return indices


def _chunk(indices: Sequence[int], number: int, count: int) -> Sequence[int]:
    size = _divide_up(len(indices), count)
    return indices[number * size : (number + 1) * size]


def _as_runs(indices: Sequence[int]) -> Runs:
    if isinstance(indices, range):
        return ((indices.start, indices.stop),) if indices else ()
    runs: list[tuple[int, int]] = []
    for index in indices:
        start = runs.pop()[0] if runs and runs[-1][1] == index else index
        runs.append((start, index + 1))
    return tuple(runs)


def _defect_of_blocks(shards: Sequence[ShardSpec]) -> str | None:
    """Return the tiling defect of shards of which some have the layout `blocks`."""
    for shard in shards:
        if shard.runs and shard.local_shape != shard.held_shape:
            return f"has a shard of {shard.local_shape}, where its placements give {shard.held_shape}"
    for first, second in combinations([shard for shard in shards if shard.runs], 2):
        by_dim = (product(*runs) for runs in zip(first.runs, second.runs, strict=True))
        if all(any(one[0] < other[1] and other[0] < one[1] for one, other in pairs) for pairs in by_dim):
            return "has shards that overlap"
    held, elements = sum(shard.held_elements for shard in shards), math.prod(shards[0].shape)
    return None if held == elements else f"has shards that hold {held} of its {elements} elements"


def sample_stride(elements: int, limit: int) -> int:
    """Return a stride that keeps at most `limit` elements.

    The stride shares no factor with any dimension, so the sample does not fall into only some of the columns.
    """
    stride = max(1, _divide_up(elements, limit))
    while math.gcd(stride, elements) > 1:
        stride += 1
    return stride


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
