"""Makes one record of every rank's samples and sums, whose size does not grow with the ranks."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repro.protocol.io import to_jsonable
from repro.protocol.records import BUCKETS, POOLED, AggregatedTensor, ShardSpec, Snapshot, sketch_rows
from repro.worker.probes.arrays import write_arrays
from repro.worker.probes.sketch import Sums


@dataclass(frozen=True)
class Part:
    """One rank's share of one tensor."""

    piece: ShardSpec
    sample: NDArray[np.float32]
    sums: Sums


@dataclass(frozen=True)
class _Copy:
    sample: NDArray[np.float32]
    sums: Sums


def write_pooled(folder: Path, name: Snapshot, ranks: list[list[Part]]) -> None:
    by_tensor: dict[str, dict[int, Part]] = {}
    for rank, parts in enumerate(ranks):
        for part in parts:
            by_tensor.setdefault(part.piece.name, {})[rank] = part
    index, values, sketches = [], [np.zeros(0, np.float32)], [np.zeros((0, BUCKETS))]
    for by_rank in by_tensor.values():
        first, copies = next(iter(by_rank.values())).piece, _copies(list(by_rank.values()))
        index.append(
            AggregatedTensor({rank: part.piece for rank, part in by_rank.items()}, [e.sums.totals for e in copies])
        )
        values += [each.sample for each in copies]
        sketches += [each.sums.sketches[: sketch_rows(name, first)] for each in copies]
    write_index(folder, name, to_jsonable(index), np.concatenate(values), np.concatenate(sketches))


def write_index(folder: Path, name: Snapshot, index: Any, values: NDArray[Any], sketches: NDArray[Any]) -> None:
    """`index` is a list of `Pooled`, as JSON data."""
    write_arrays(
        folder / f"{name}{POOLED}",
        index=np.frombuffer(json.dumps(index).encode(), np.uint8),
        values=values.astype(np.float32),
        sketches=sketches.astype(np.float32),
    )


def _copies(parts: list[Part]) -> list[_Copy]:
    """The first replica; and if any other differs from it, the one that differs most."""
    replicas: dict[int, list[Part]] = {}
    for part in parts:
        replicas.setdefault(part.piece.replica, []).append(part)
    first, *others = (_assemble(each, parts[0].piece) for each in replicas.values())

    def distance(copy: _Copy) -> float:
        length = float(np.linalg.norm(copy.sums.sketches[0] - first.sums.sketches[0]))
        return math.inf if math.isnan(length) else length

    others = [each for each in others if each.sums.totals.checksum != first.sums.totals.checksum]
    return [first, max(others, key=distance)] if others else [first]


def _assemble(parts: list[Part], first: ShardSpec) -> _Copy:
    """Pieces that do not fit are left for the judge to find in the index."""
    sample = np.zeros(first.sample_size, np.float32)
    for part in parts:
        place = sample[part.piece.recorded.start // first.stride :][: len(part.sample)]
        place[:] = part.sample[: len(place)]
    return _Copy(sample, reduce(add, (part.sums for part in parts)))
