"""Puts the ranks' pieces together into logical tensors, whatever their layout."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from repro.contract.records import Piece

Values = NDArray[np.float64]
Recorded = NDArray[np.float32]

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


@dataclass(frozen=True)
class Logical:
    pieces: dict[int, Piece]
    """By rank."""
    recorded: dict[int, Recorded]

    @property
    def first(self) -> Piece:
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
        stride, copies = self.first.stride, {}
        for ranks in self._ranks_by_replica:
            values = np.zeros(len(range(0, math.prod(self.first.shape), stride)))
            for rank in ranks:
                begin = self.pieces[rank].recorded.start // stride
                values[begin : begin + len(self.recorded[rank])] = self.recorded[rank]
            copies[values.tobytes()] = values
        return list(copies.values())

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


def reassemble(ranks: list[list[tuple[Piece, Recorded]]]) -> dict[str, Logical]:
    tensors: dict[str, Logical] = {}
    for rank, pieces in enumerate(ranks):
        for piece, values in pieces:
            tensor = tensors.setdefault(piece.name, Logical({}, {}))
            tensor.pieces[rank], tensor.recorded[rank] = piece, values
    return tensors


def spacing(values: Values, *dtypes: str) -> Values:
    """The distance from each value to the next in the coarsest of `dtypes`."""
    bits = min(_SIGNIFICANT_BITS.get(dtype, 24) for dtype in dtypes)
    return np.where(values == 0, 0.0, np.ldexp(1.0, np.frexp(values)[1] - bits))


def norm(values: Values) -> float:
    return float(np.linalg.norm(values))
