"""Writes a snapshot, which is a record of a set of tensors at one moment, such as all gradients at step 1.

Ordinarily each rank writes its own shards. In a large job rank 0 writes one pooled snapshot for all ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from repro.protocol.io import write_json
from repro.protocol.records import Snapshot
from repro.protocol.shards import ShardSpec
from repro.worker.capture.aggregate import ShardSample, write_arrays, write_pooled
from repro.worker.capture.sketch import UpdateState, stats_of
from repro.worker.models.base import LocalShard

T = TypeVar("T")
TensorReader = Callable[[torch.Tensor], "torch.Tensor | None"]
"""Given a parameter, returns the tensor to record for it, such as its gradient, or None if there is none."""


def write_snapshot(
    is_pooled: bool,
    folder: Path,
    name: Snapshot,
    shards: Iterable[LocalShard],
    read: TensorReader = lambda tensor: tensor,
    updates: Mapping[str, UpdateState] | None = None,
) -> None:
    """Record what `read` returns for each shard. Every rank must call this.

    A pooled snapshot also gets a sketch of the update of each tensor in `updates`. Only samples and sums leave a rank.
    """
    if is_pooled:
        samples = [
            ShardSample(
                spec, sample_of(spec, flat), stats_of(torch, flat, spec.indices, (updates or {}).get(spec.name))
            )
            for spec, flat in _read_shards(shards, read)
        ]
        if samples_by_rank := gather_on_rank_0(samples):
            write_pooled(folder, name, samples_by_rank)
        return
    write_samples(folder, name, {spec: sample_of(spec, flat) for spec, flat in _read_shards(shards, read)})


def write_samples(
    folder: Path, name: Snapshot, samples: Mapping[ShardSpec, NDArray[np.float32]], compression_level: int = 1
) -> None:
    """Write this rank's own part of a snapshot. This takes no collective."""
    values = np.concatenate([np.zeros(0, np.float32), *samples.values()])
    write_arrays(folder / f"{name}.npz", compression_level, values=values)
    write_json(folder / f"{name}.json", list(samples), indent=None)  # The index comes last: it marks a whole snapshot.


def all_gather(value: T) -> list[T]:
    """Return every rank's small Python value, by rank."""
    values: list[Any] = [None for _ in range(dist.get_world_size())]
    dist.all_gather_object(values, value)
    return values


def broadcast_from(source: int, value: T) -> T:
    """Return the Python value of the rank `source` on every rank."""
    values = [value]
    dist.broadcast_object_list(values, source)
    return values[0]


def gather_on_rank_0(value: T) -> list[T]:
    """Return every rank's Python value on rank 0, and an empty list on the other ranks."""
    values: list[Any] = [None for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None)
    return values


def _read_shards(shards: Iterable[LocalShard], read: TensorReader) -> Iterator[tuple[ShardSpec, torch.Tensor]]:
    """Yield the flat elements to record. Where `read` gives None, the shard is left out unless it is empty anyway."""
    for shard in shards:
        tensor = read(shard.tensor)
        if tensor is not None:
            yield shard.spec, shard.elements(tensor)
        elif not shard.spec.indices:
            yield shard.spec, torch.zeros(0)


def sample_of(spec: ShardSpec, flat: torch.Tensor) -> NDArray[np.float32]:
    """Return a copy of those of a shard's flat elements that are recorded."""
    sample: NDArray[np.float32] = flat[spec.recorded_slice].to("cpu", torch.float32, copy=True).numpy()
    return sample
