"""Puts the shards that the ranks recorded together into whole tensors, whatever their layout.

Of a large tensor only a sample is recorded. In a pooled snapshot such a tensor also has a sketch: a short linear
projection of all its elements that approximately preserves L2 distances.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, AggregatedTensor, Snapshot, Totals, sketch_rows
from repro.protocol.shards import ShardSpec
from repro.results.array_file import ArrayFile, ReadValues, Recorded

MARGIN = 1.25
"""A safety factor for norms that are estimated from sketches. It is over four of their standard deviations of 4.5%."""


@dataclass(frozen=True)
class Sketched:
    """The sketches and totals of one replica of a tensor, which cover all of its elements."""

    totals: Totals
    rows: NDArray[np.float64]
    """The sketch of the values and, in the snapshot `end`, a second one of the update."""

    @property
    def finite(self) -> bool:
        """Whether every element is finite."""
        return math.isfinite(self.totals.squares)

    @property
    def length(self) -> float:
        """The exact L2 norm of the tensor."""
        return math.sqrt(self.totals.squares)

    def minus(self, other: "Sketched") -> NDArray[np.float64]:
        """Return the sketch of the difference. It is exactly 0 for equal tensors, however their shards were summed."""
        difference: NDArray[np.float64] = self.rows[0] - other.rows[0]
        return np.zeros_like(difference) if self.totals.checksum == other.totals.checksum else difference

    def distance(self, other: "Sketched") -> float:
        """Return an estimate of the L2 distance between the two tensors."""
        return float(np.linalg.norm(self.minus(other)))


Values = NDArray[np.float64]

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
_TENSORS_IN_MEMORY = 16
"""Judging one weight takes its values in seven snapshots, so those of about two weights are kept."""


@dataclass(frozen=True, eq=False)
class FullTensor:
    """One whole tensor of a snapshot, as the shards that the ranks recorded of it."""

    pieces: dict[int, ShardSpec]
    """The shard that each rank holds, by rank."""
    recorded: dict[int, ReadValues]
    """The values that each rank recorded, by rank. It is empty in a pooled snapshot."""
    pooled: list[ReadValues] = field(default_factory=list)
    """In a pooled snapshot, the values of the replicas, which rank 0 has already put together."""
    sketched: list[Sketched] = field(default_factory=list)
    """The sketches that go with `pooled`, if those values are only samples."""

    @property
    def first(self) -> ShardSpec:
        """The lowest rank's shard, which gives the tensor's name, shape and dtype."""
        return next(iter(self.pieces.values()))

    @cached_property
    def _ranks_by_replica(self) -> list[list[int]]:
        ranks = defaultdict(list)
        for rank, shard in self.pieces.items():
            ranks[shard.replica].append(rank)
        return list(ranks.values())

    @property
    def copies(self) -> int:
        """The number of replicas that the ranks hold, whether or not they are equal."""
        return len(self._ranks_by_replica)

    @property
    def replicas(self) -> list[Values]:
        """The flat values of each distinct replica of the tensor. Elements that no rank recorded are 0."""
        return [replica.astype(np.float64) for replica in self._read_replicas()]

    @lru_cache(_TENSORS_IN_MEMORY)  # noqa: B019
    def _read_replicas(self) -> list[Recorded]:
        if self.pooled:
            return [read() for read in self.pooled]
        distinct: list[Recorded] = []
        for ranks in self._ranks_by_replica:
            values = np.zeros(self.first.sample_size, np.float32)
            for rank in ranks:
                self.pieces[rank].add_to_sample(values, self.recorded[rank]())
            if not any(np.array_equal(values.view(np.int32), earlier.view(np.int32)) for earlier in distinct):
                distinct.append(values)
        return distinct

    def finite(self, copies: int | None = None) -> bool:
        """Return whether the first `copies` replicas, or all, are finite. Sketches extend that beyond the sample."""
        sample_is_finite = bool(np.isfinite(self._read_replicas()[:copies]).all())
        return sample_is_finite and all(sketch.finite for sketch in self.sketched[:copies])

    @cached_property
    def defect(self) -> str | None:
        """Why the shards do not make up the tensor, as a predicate to follow its name, or None if they do."""
        shape = self.first.shape
        for rank, shard in self.pieces.items():
            if shard.shape != shape:
                return f"is {shard.shape} on rank {rank} and {shape} elsewhere"
            if shard.layout in ("rows", "dtensor") and shard.local_shape[1:] != shape[1:]:
                return f"has rows of {shard.local_shape[1:]} on rank {rank}, where the model's are {shape[1:]}"
        replicas = ([self.pieces[rank] for rank in ranks] for ranks in self._ranks_by_replica)
        return next(filter(None, map(ShardSpec.tiling_defect, replicas)), None)


def reassemble(ranks: list[list[tuple[ShardSpec, ReadValues]]]) -> dict[str, FullTensor]:
    """Group the shards that each rank recorded into whole tensors, by name."""
    tensors: dict[str, FullTensor] = {}
    for rank, shards in enumerate(ranks):
        for shard, values in shards:
            tensor = tensors.setdefault(shard.name, FullTensor({}, {}))
            tensor.pieces[rank], tensor.recorded[rank] = shard, values
    return tensors


def unpool(
    snapshot: Snapshot, index: list[AggregatedTensor], values: ArrayFile, sketches: Recorded
) -> dict[str, FullTensor]:
    """Split the arrays of a pooled snapshot into tensors. Raise ValueError if they do not match the index."""
    tensors, values_used, rows_used = {}, 0, 0
    for entry in index:
        if not entry.pieces or not entry.copies:
            raise ValueError("an empty entry")
        tensor = FullTensor(entry.pieces, {})
        size, rows = tensor.first.sample_size, sketch_rows(snapshot, tensor.first)
        for totals in entry.copies:
            tensor.pooled.append(values.part(values_used, size))
            if rows:
                tensor.sketched.append(Sketched(totals, sketches[rows_used : rows_used + rows].astype(np.float64)))
            values_used, rows_used = values_used + size, rows_used + rows
        tensors[tensor.first.name] = tensor
    if values.size != values_used or sketches.shape != (rows_used, BUCKETS):
        raise ValueError("arrays of another size")
    return tensors


def spacing(values: Values, *dtypes: str) -> Values:
    """Return the distance from each value to the next representable one in the coarsest of `dtypes`."""
    return np.where(values == 0, 0.0, np.ldexp(epsilon(*dtypes), np.frexp(values)[1] - 1))


def epsilon(*dtypes: str) -> float:
    """Return the machine epsilon of the coarsest of `dtypes`, which bounds `spacing` relative to a value."""
    return 2.0 ** (1 - min(_SIGNIFICANT_BITS.get(dtype, 24) for dtype in dtypes))


def norm(values: Values) -> float:
    """Return the L2 norm."""
    return float(np.linalg.norm(values))
