"""Initial weights that depend only on the seed and on each tensor's name, and so not on a wrapper or a version."""

import zlib

import numpy as np
import torch

from repro.protocol.job import Job
from repro.worker.models.base import LocalShard

_HALF_WIDTH = 0.02 * 3**0.5
"""Uniform values within this distance of 0 have the usual standard deviation of 0.02."""
_CHUNK = 1 << 22


def load_shared_start(shard: LocalShard, job: Job, mean: float = 0.0) -> None:
    """Overwrite a shard in place, so that a compiled model stays valid."""
    indices = shard.spec.indices
    bits = np.random.PCG64([job.training.seed, zlib.crc32(shard.spec.name.encode())])
    bits.advance(indices.start)  # Each element takes one draw.
    generator = np.random.Generator(bits)
    values = torch.empty(len(indices), dtype=getattr(torch, job.shared_start_dtype))
    for chunk in values.split(_CHUNK):
        chunk.copy_(torch.from_numpy((generator.random(len(chunk)) * 2 - 1) * _HALF_WIDTH + mean))
    shard.overwrite(values)
