"""Describes which elements of a tensor one rank holds, and does all the arithmetic on that.

The logical index of an element is its position in the whole, unsharded tensor in row-major order. Every sharding
that the worker supports gives a rank one contiguous range of logical indices. Only this module relies on that
directly: other code asks a `ShardSpec` for indices and slices, and never computes with its offset, count or stride.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Layout = Literal["whole", "flat", "rows", "dtensor"]
"""How a rank stores its part: all of the tensor, a 1-D slice (FSDP1), padded rows (Thunder) or a DTensor's rows."""


@dataclass(frozen=True)
class ShardLocation:
    """Where a parallel strategy has put a rank's local tensor within the whole one."""

    layout: Layout
    replica: int
    """The number of the copy of the model that this rank holds a part of."""
    offset: int = 0
    """The logical index of the first local element. It may lie past the end, if the rank holds only padding."""

    @classmethod
    def in_dtensor(cls, replica: int, shape: Sequence[int], shard_rank: int, shard_count: int) -> ShardLocation:
        """Locate one shard of a DTensor of this whole shape, whose rows are split as by `torch.chunk`."""
        rows_per_shard = _divide_up(shape[0], shard_count)
        return cls("dtensor", replica, shard_rank * rows_per_shard * math.prod(shape[1:]))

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

    @classmethod
    def at(
        cls, location: ShardLocation, name: str, shape: Shape, dtype: str, local_shape: Shape, sample_limit: int
    ) -> ShardSpec:
        """Describe the local tensor at `location`, with a sample of at most `sample_limit` elements of the whole."""
        elements = math.prod(shape)
        offset = min(location.offset, elements)
        count = min(math.prod(local_shape), elements - offset)
        stride = sample_stride(elements, sample_limit)
        return cls(name, shape, dtype, location.layout, local_shape, location.replica, offset, count, stride)

    @property
    def indices(self) -> range:
        """The logical indices of this shard's elements, in their local order."""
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

    @staticmethod
    def tiling_defect(shards: Sequence[ShardSpec]) -> str | None:
        """Return why the shards of one replica do not make up their tensor exactly, or None if they do.

        The text is a predicate that follows the tensor's name in a message.
        """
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
