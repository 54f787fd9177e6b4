"""Records a set of tensors: each rank its own pieces, or pooled by rank 0."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.protocol.records import ShardSpec, Snapshot
from repro.worker.probes.arrays import write_arrays
from repro.worker.probes.pool import Part, write_pooled
from repro.worker.probes.sketch import Trained, sums_of
from repro.worker.wrapped_model import LocalShard, local_part

Read = Callable[[torch.Tensor], "torch.Tensor | None"]


def snapshot_writer(job: Job) -> Callable[..., None]:
    return pool_snapshot if job.pooled_samples else write_snapshot


def write_snapshot(
    folder: Path, name: Snapshot, tensors: Iterable[LocalShard], read: Read = lambda tensor: tensor
) -> None:
    """Values to NAME.npz, then their index to NAME.json."""
    pieces, values = [], [np.zeros(0, np.float32)]
    for piece, flat in _flat_pieces(tensors, read):
        pieces.append(piece)
        values.append(_sample(piece, flat))
    write_arrays(folder / f"{name}.npz", values=np.concatenate(values))
    write_json(folder / f"{name}.json", pieces, indent=None)


def pool_snapshot(
    folder: Path,
    name: Snapshot,
    tensors: Iterable[LocalShard],
    read: Read = lambda tensor: tensor,
    trained: Mapping[str, Trained] | None = None,
) -> None:
    """Only samples and sums leave a rank."""
    parts = [
        Part(piece, _sample(piece, flat), sums_of(torch, flat, piece.offset, (trained or {}).get(piece.name)))
        for piece, flat in _flat_pieces(tensors, read)
    ]
    ranks: list[list[Part]] | None = [[] for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else None
    dist.gather_object(parts, ranks)
    if ranks:
        write_pooled(folder, name, ranks)


def flat_part(piece: ShardSpec, tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, less any padding."""
    return local_part(tensor).reshape(-1)[: piece.count]


def _flat_pieces(tensors: Iterable[LocalShard], read: Read) -> Iterator[tuple[ShardSpec, torch.Tensor]]:
    """`read` gives what to record of a tensor, such as its gradient. Where that is None, the piece is left out."""
    for held in tensors:
        tensor = read(held.tensor)
        if tensor is not None:
            yield held.piece, flat_part(held.piece, tensor)
        elif not held.piece.count:
            yield held.piece, torch.zeros(0)


def _sample(piece: ShardSpec, flat: torch.Tensor) -> NDArray[np.float32]:
    sample: NDArray[np.float32] = (
        flat[piece.recorded.start - piece.offset :: piece.stride].to("cpu", torch.float32, copy=True).numpy()
    )
    return sample
