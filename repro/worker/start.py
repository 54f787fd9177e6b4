"""The shared start: weights that depend on nothing but the seed, the tensor's name and the element's index."""

from __future__ import annotations

import zlib

import numpy as np
import torch

from repro.contract.job import Job
from repro.contract.records import Piece
from repro.worker.model import initial_buffers
from repro.worker.subject import Subject, local_part

_HALF_WIDTH = 0.02 * 3**0.5
"""Uniform values with LitGPT's standard deviation of 0.02."""
_CHUNK = 1 << 22


def load_shared_start(subject: Subject, job: Job) -> None:
    """Overwrite this rank's shards in place, so that a compiled model stays valid and no rank holds a whole one."""
    dtype = getattr(torch, job.shared_start_dtype)
    for held in subject.parameters():
        flat = local_part(held.tensor).view(-1)
        for begin in range(0, held.piece.count, _CHUNK):
            count = min(_CHUNK, held.piece.count - begin)
            flat[begin : begin + count] = _values(held.piece, job.training.seed, begin, count).to(dtype)
    tables = initial_buffers(subject.model)
    for held in subject.buffers():
        local_part(held.tensor).copy_(tables.get(held.piece.name, torch.zeros(())).to(dtype))


def _values(piece: Piece, seed: int, begin: int, count: int) -> torch.Tensor:
    bits = np.random.PCG64([seed, zlib.crc32(piece.name.encode())])
    bits.advance(piece.offset + begin)  # One draw is one element.
    values = (np.random.Generator(bits).random(count) * 2 - 1) * _HALF_WIDTH
    is_norm = len(piece.shape) == 1 and piece.name.endswith("weight")
    return torch.from_numpy(values + is_norm)
