"""What sketches say about all the elements of a tensor of which only a sample was recorded.

Puts the ranks' pieces together into logical tensors, whatever their layout.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, AggregatedTensor, ShardSpec, Snapshot, Totals, sketch_rows

MARGIN = 1.25
"""A sketch's length has a standard deviation of 4.5% of the tensor's. This factor is over four of them."""


@dataclass(frozen=True)
class Sketched:
    """One copy of a tensor."""

    totals: Totals
    rows: NDArray[np.float64]
    """The sketch of its values, and at the end that of its update."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.totals.squares)

    @property
    def length(self) -> float:
        return math.sqrt(self.totals.squares)

    def minus(self, other: "Sketched") -> NDArray[np.float64]:
        """Exactly 0 for equal tensors, in whatever order their shards were added."""
        difference: NDArray[np.float64] = self.rows[0] - other.rows[0]
        return np.zeros_like(difference) if self.totals.checksum == other.totals.checksum else difference

    def distance(self, other: "Sketched") -> float:
        return float(np.linalg.norm(self.minus(other)))


Values = NDArray[np.float64]
Recorded = NDArray[np.float32]

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


@dataclass(frozen=True)
class FullTensor:
    pieces: dict[int, ShardSpec]
    """By rank."""
    recorded: dict[int, Recorded]
    pooled: list[Recorded] = field(default_factory=list)
    """In place of `recorded`: the copies, put together by rank 0."""
    sketched: list[Sketched] = field(default_factory=list)
    """For each of `pooled`, where those are only samples."""

    @property
    def first(self) -> ShardSpec:
        return next(iter(self.pieces.values()))

    @cached_property
    def _ranks_by_replica(self) -> list[list[int]]:
        ranks = defaultdict(list)
        for rank, piece in self.pieces.items():
            ranks[piece.replica].append(rank)
        return list(ranks.values())

    @cached_property
    def replicas(self) -> list[Values]:
        """Each distinct copy of the tensor, flat. Elements that no rank recorded are 0."""
        if self.pooled:
            return [each.astype(np.float64) for each in self.pooled]
        stride, copies = self.first.stride, {}
        for ranks in self._ranks_by_replica:
            values = np.zeros(self.first.sample_size)
            for rank in ranks:
                begin = self.pieces[rank].recorded.start // stride
                values[begin : begin + len(self.recorded[rank])] = self.recorded[rank]
            copies[values.tobytes()] = values
        return list(copies.values())

    def finite(self, copies: int | None = None) -> bool:
        """The first so many copies, or all; beyond the sample too where there are sketches."""
        return bool(np.isfinite(self.replicas[:copies]).all()) and all(each.finite for each in self.sketched[:copies])

    @cached_property
    def defect(self) -> str | None:
        """Why the pieces do not make up the tensor, if they do not."""
        shape = self.first.shape
        for rank, piece in self.pieces.items():
            if piece.shape != shape:
                return f"is {piece.shape} on rank {rank} and {shape} elsewhere"
            if piece.layout in ("rows", "dtensor") and piece.local_shape[1:] != shape[1:]:
                return f"has rows of {piece.local_shape[1:]} on rank {rank}, where the model's are {shape[1:]}"
        for ranks in self._ranks_by_replica:
            pieces = sorted((self.pieces[rank] for rank in ranks), key=lambda piece: piece.offset)
            covered = 0
            for piece in (each for each in pieces if each.count):
                if piece.offset != covered:
                    return (
                        f"has shards that {'overlap' if piece.offset < covered else 'leave a gap'} at element {covered}"
                    )
                covered += piece.count
            if covered != math.prod(shape):
                return f"has shards that hold {covered} of its {math.prod(shape)} elements"
            padding = sum(math.prod(piece.local_shape) - piece.count for piece in pieces)
            if padding and padding >= len(pieces) * math.prod(shape[1:]):
                return f"has shards that hold {padding} elements too many"
        return None


def reassemble(ranks: list[list[tuple[ShardSpec, Recorded]]]) -> dict[str, FullTensor]:
    tensors: dict[str, FullTensor] = {}
    for rank, pieces in enumerate(ranks):
        for piece, values in pieces:
            tensor = tensors.setdefault(piece.name, FullTensor({}, {}))
            tensor.pieces[rank], tensor.recorded[rank] = piece, values
    return tensors


def unpool(
    snapshot: Snapshot, index: list[AggregatedTensor], values: Recorded, sketches: Recorded
) -> dict[str, FullTensor]:
    """Raises ValueError if the arrays are not what the index describes."""
    tensors, used, rows_used = {}, 0, 0
    for entry in index:
        if not entry.pieces or not entry.copies:
            raise ValueError("an empty entry")
        tensor = FullTensor(entry.pieces, {})
        size, rows = tensor.first.sample_size, sketch_rows(snapshot, tensor.first)
        for totals in entry.copies:
            tensor.pooled.append(values[used : (used := used + size)])
            if rows:
                own = sketches[rows_used : (rows_used := rows_used + rows)]
                tensor.sketched.append(Sketched(totals, own.astype(np.float64)))
        tensors[tensor.first.name] = tensor
    if values.shape != (used,) or sketches.shape != (rows_used, BUCKETS):
        raise ValueError("arrays of another size")
    return tensors


def spacing(values: Values, *dtypes: str) -> Values:
    """The distance from each value to the next in the coarsest of `dtypes`."""
    return np.where(values == 0, 0.0, np.ldexp(epsilon(*dtypes), np.frexp(values)[1] - 1))


def epsilon(*dtypes: str) -> float:
    """The most that `spacing` is of a value."""
    return 2.0 ** (1 - min(_SIGNIFICANT_BITS.get(dtype, 24) for dtype in dtypes))


def norm(values: Values) -> float:
    return float(np.linalg.norm(values))
