"""Joins the sketches that the ranks made of their shards into the rows of a history.

Rank 0 does this in the worker's own training. For a script, whose ranks write their own files, the host does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from repro.protocol import records

ZERO_SKETCH = np.zeros(records.BUCKETS)


@dataclass(frozen=True)
class ShardSketch:
    """What one rank contributes to one tensor at one step of the history."""

    replica: int
    elements: int
    sketch: NDArray[np.float64] | None
    """The sketch of the rank's elements, or None if the rank has no gradient for the tensor."""


StepSketches = dict[tuple[records.Stage, str], ShardSketch]
"""One rank's sketches of one step, by the stage and the name of the tensor."""


def history_rows(step: int, ranks: list[StepSketches]) -> Iterator[tuple[records.HistoryEntry, NDArray[np.float64]]]:
    """Yield the entry and the sketch of each tensor's first replica, in the order in which the ranks met them."""
    tensors: dict[tuple[records.Stage, str], dict[int, ShardSketch]] = defaultdict(dict)
    for rank, step_sketches in enumerate(ranks):
        for key, shard in step_sketches.items():
            tensors[key][rank] = shard
    for (stage, name), shards in tensors.items():
        sketches = {rank: shard.sketch for rank, shard in shards.items() if shard.sketch is not None}
        if not sketches:
            continue
        ranks_by_replica: dict[int, list[int]] = defaultdict(list)
        for rank, shard in shards.items():
            ranks_by_replica[shard.replica].append(rank)
        groups = list(ranks_by_replica.values())
        replicas = [np.sum([sketches.get(rank, ZERO_SKETCH) for rank in group], 0) for group in groups]
        distances = [sketch_distance(replica, replicas[0]) for replica in replicas]
        spread = max(distances)
        odd_rank = groups[distances.index(spread)][0] if spread else None
        broken_ranks = [rank for rank, sketch in sketches.items() if not np.isfinite(sketch).all()]
        elements = sum(shards[rank].elements for rank in groups[0])
        yield records.HistoryEntry(step, stage, name, elements, spread, odd_rank, broken_ranks), replicas[0]


def sketch_distance(sketch: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Return the L2 distance, which is 0 for identical sketches even with NaNs, and otherwise infinite with them."""
    if np.array_equal(sketch, other, equal_nan=True):
        return 0.0
    distance = float(np.linalg.norm(sketch - other))
    return math.inf if math.isnan(distance) else distance
