"""Combines what all ranks captured into one file, whose arrays do not grow with the number of ranks.

Rank 0 does this for pooled snapshots and for a pass's history. This module needs NumPy, but not torch.
"""

import json
import math
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repro.protocol import records
from repro.protocol.io import to_jsonable
from repro.protocol.shards import ShardSpec
from repro.worker.capture.sketch import ShardStats

ZERO_SKETCH = np.zeros(records.BUCKETS)


@dataclass(frozen=True)
class ShardSample:
    """What one rank contributes to one tensor of a pooled snapshot."""

    spec: ShardSpec
    sample: NDArray[np.float32]
    stats: ShardStats


@dataclass(frozen=True)
class ShardSketch:
    """What one rank contributes to one tensor at one step of the history."""

    replica: int
    elements: int
    sketch: NDArray[np.float64] | None
    """The sketch of the rank's elements, or None if the rank has no gradient for the tensor."""


StepSketches = dict[tuple[records.Stage, str], ShardSketch]
"""One rank's sketches of one step, by the stage and the name of the tensor."""


@dataclass(frozen=True)
class _ReplicaSample:
    """The sample and the sums of one whole replica of a tensor."""

    sample: NDArray[np.float32]
    stats: ShardStats


def write_arrays(path: Path, **arrays: NDArray[Any]) -> None:
    """Write an `.npz` file. The fixed level of `np.savez_compressed` takes longer than training a small model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def write_indexed_arrays(path: Path, index: Any, **arrays: NDArray[Any]) -> None:
    """Write arrays as float32, together with the JSON data that says what they hold."""
    encoded_index = np.frombuffer(json.dumps(index).encode(), np.uint8)
    write_arrays(path, index=encoded_index, **{name: array.astype(np.float32) for name, array in arrays.items()})


def write_pooled(folder: Path, name: records.Snapshot, ranks: list[list[ShardSample]]) -> None:
    """Write one snapshot from the samples of every rank."""
    tensors: dict[str, dict[int, ShardSample]] = defaultdict(dict)
    for rank, shards in enumerate(ranks):
        for shard in shards:
            tensors[shard.spec.name][rank] = shard
    index, values, sketches = [], [np.zeros(0, np.float32)], [np.zeros((0, records.BUCKETS))]
    for shard_by_rank in tensors.values():
        shards = list(shard_by_rank.values())
        replicas = _replicas_to_keep(shards)
        specs = {rank: shard.spec for rank, shard in shard_by_rank.items()}
        index.append(records.AggregatedTensor(specs, [replica.stats.totals for replica in replicas]))
        values += [replica.sample for replica in replicas]
        sketches += [replica.stats.sketches[: records.sketch_rows(name, shards[0].spec)] for replica in replicas]
    path = folder / f"{name}{records.POOLED}"
    write_indexed_arrays(path, to_jsonable(index), values=np.concatenate(values), sketches=np.concatenate(sketches))


def _replicas_to_keep(shards: list[ShardSample]) -> list[_ReplicaSample]:
    """Join the shards of one tensor into replicas, and return one or two of those.

    The first is the lowest rank's. The second is, of those with another checksum, the one whose sketch is furthest off.
    """
    by_replica: dict[int, list[ShardSample]] = defaultdict(list)
    for shard in shards:
        by_replica[shard.spec.replica].append(shard)
    first, *others = (_join_shards(members, shards[0].spec.sample_size) for members in by_replica.values())
    differing = [other for other in others if other.stats.totals.checksum != first.stats.totals.checksum]
    if not differing:
        return [first]
    return [first, max(differing, key=lambda other: _distance(other.stats.sketches[0], first.stats.sketches[0]))]


def _join_shards(shards: list[ShardSample], sample_size: int) -> _ReplicaSample:
    """Put one replica together. Shards that do not fit are cut off, and the host finds the defect in the index."""
    sample = np.zeros(sample_size, np.float32)
    for shard in shards:
        place = sample[shard.spec.place_in_sample][: len(shard.sample)]
        place[:] = shard.sample[: len(place)]
    return _ReplicaSample(sample, reduce(add, (shard.stats for shard in shards)))


def write_history(folder: Path, steps: Iterable[list[StepSketches]]) -> None:
    """Write a pass's history. For each step from step 0, `steps` has the sketches of every rank."""
    rows = [row for step, ranks in enumerate(steps) for row in _history_rows(step, ranks)]
    index = to_jsonable([entry for entry, _ in rows])
    write_indexed_arrays(folder / records.HISTORY, index, sketches=np.array([sketch for _, sketch in rows]))


def _history_rows(step: int, ranks: list[StepSketches]) -> Iterator[tuple[records.HistoryEntry, NDArray[np.float64]]]:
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
        distances = [_distance(replica, replicas[0]) for replica in replicas]
        spread = max(distances)
        odd_rank = groups[distances.index(spread)][0] if spread else None
        broken_ranks = [rank for rank, sketch in sketches.items() if not np.isfinite(sketch).all()]
        elements = sum(shards[rank].elements for rank in groups[0])
        yield records.HistoryEntry(step, stage, name, elements, spread, odd_rank, broken_ranks), replicas[0]


def _distance(sketch: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Return the L2 distance, which is 0 for identical sketches even with NaNs, and otherwise infinite with them."""
    if np.array_equal(sketch, other, equal_nan=True):
        return 0.0
    distance = float(np.linalg.norm(sketch - other))
    return math.inf if math.isnan(distance) else distance
