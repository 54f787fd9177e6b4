"""Combines what all ranks captured into one file, whose arrays do not grow with the number of ranks.

Rank 0 does this for pooled snapshots and for a pass's history. This module needs NumPy, but not torch.
"""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable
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
from repro.protocol.sketches import StepSketches, history_rows, sketch_distance
from repro.worker.capture.sketch import ShardStats


@dataclass(frozen=True)
class ShardSample:
    """What one rank contributes to one tensor of a pooled snapshot."""

    spec: ShardSpec
    sample: NDArray[np.float32]
    stats: ShardStats


@dataclass(frozen=True)
class _ReplicaSample:
    """The sample and the sums of one whole replica of a tensor."""

    sample: NDArray[np.float32]
    stats: ShardStats


def write_arrays(path: Path, compression_level: int = 1, /, **arrays: NDArray[Any]) -> None:
    """Write an `.npz` file. The fixed level of `np.savez_compressed` takes longer than training a small model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=compression_level) as archive:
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
    return [first, max(differing, key=lambda other: sketch_distance(other.stats.sketches[0], first.stats.sketches[0]))]


def _join_shards(shards: list[ShardSample], sample_size: int) -> _ReplicaSample:
    """Put one replica together. If the shards do not fit, the host finds the defect in the index."""
    sample = np.zeros(sample_size, np.float32)
    for shard in shards:
        shard.spec.add_to_sample(sample, shard.sample)
    return _ReplicaSample(sample, reduce(add, (shard.stats for shard in shards)))


def write_history(folder: Path, steps: Iterable[list[StepSketches]]) -> None:
    """Write a pass's history. For each step from step 0, `steps` has the sketches of every rank."""
    rows = [row for step, ranks in enumerate(steps) for row in history_rows(step, ranks)]
    index = to_jsonable([entry for entry, _ in rows])
    write_indexed_arrays(folder / records.HISTORY, index, sketches=np.array([sketch for _, sketch in rows]))
