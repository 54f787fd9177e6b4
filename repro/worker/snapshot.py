"""Writes this rank's pieces of a set of tensors: values to NAME.npz, then their index to NAME.json."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from repro.contract.files import write_json
from repro.contract.records import Snapshot
from repro.worker.subject import Held, local_part


def write_snapshot(
    folder: Path,
    name: Snapshot,
    tensors: Iterable[Held],
    read: Callable[[torch.Tensor], torch.Tensor | None] = lambda tensor: tensor,
) -> None:
    """Record `read(tensor)` of each tensor, such as its gradient. Where that is None, the piece is left out."""
    pieces, values = [], [np.zeros(0, np.float32)]
    for held in tensors:
        piece, tensor = held.piece, read(held.tensor)
        if piece.count and tensor is None:
            continue
        pieces.append(piece)
        if tensor is not None:
            first = piece.recorded.start - piece.offset
            sample = local_part(tensor).reshape(-1)[first : piece.count : piece.stride]
            values.append(sample.to("cpu", torch.float32).numpy())
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / f"{name}.npz", values=np.concatenate(values))
    write_json(folder / f"{name}.json", pieces, indent=None)
