"""Makes one history of every rank's sketches."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from repro.protocol.io import to_jsonable
from repro.protocol.records import BUCKETS, HISTORY, HistoryEntry, Stage
from repro.worker.probes.arrays import write_arrays

ZERO = np.zeros(BUCKETS)


@dataclass(frozen=True)
class Share:
    replica: int
    elements: int
    sketch: NDArray[np.float64] | None
    """None where the rank has no gradient."""


Rows = dict[tuple[Stage, str], Share]


def write_history(folder: Path, steps: Iterable[list[Rows]]) -> None:
    """`steps` has every rank's rows for each step, from step 0."""
    entries = [each for step, ranks in enumerate(steps) for each in _pooled(step, ranks)]
    index = json.dumps(to_jsonable([entry for entry, _ in entries])).encode()
    sketches = np.array([sketch for _, sketch in entries], np.float32)
    write_arrays(folder / HISTORY, index=np.frombuffer(index, np.uint8), sketches=sketches)


def _pooled(step: int, ranks: list[Rows]) -> Iterator[tuple[HistoryEntry, NDArray[np.float64]]]:
    """Each tensor's first replica, in the order in which the ranks met them."""
    by_tensor: dict[tuple[Stage, str], dict[int, Share]] = defaultdict(dict)
    for rank, rows in enumerate(ranks):
        for key, part in rows.items():
            by_tensor[key][rank] = part
    for (stage, name), parts in by_tensor.items():
        sketches = {rank: part.sketch for rank, part in parts.items() if part.sketch is not None}
        if not sketches:
            continue
        members: dict[int, list[int]] = defaultdict(list)
        for rank, part in parts.items():
            members[part.replica].append(rank)
        copies = {each[0]: np.sum([sketches.get(rank, ZERO) for rank in each], 0) for each in members.values()}
        own, first = next(iter(members.values())), next(iter(copies.values()))
        spread, odd = max((_distance(copy, first), -rank) for rank, copy in copies.items())
        broken = [rank for rank, sketch in sketches.items() if not np.isfinite(sketch).all()]
        elements = sum(parts[rank].elements for rank in own)
        yield HistoryEntry(step, stage, name, elements, spread, -odd if spread else None, broken), first


def _distance(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> float:
    if np.array_equal(ours, theirs, equal_nan=True):
        return 0.0
    length = float(np.linalg.norm(ours - theirs))
    return math.inf if math.isnan(length) else length
