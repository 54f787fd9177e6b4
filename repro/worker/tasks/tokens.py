"""Random token batches. The global batch does not depend on how ranks and micro-steps divide it."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from repro.contract.job import TOKENS, Training
from repro.worker.tasks.task import Batch

IGNORED_TARGET = -1
_SHORTEST = 10


def micro_batch(training: Training, block_size: int, step: int, index: int) -> Batch:
    """Its data are the inputs and the targets."""
    first = index * training.micro_batch_size
    samples = [_sample(training, block_size, step, first + row) for row in range(training.micro_batch_size)]
    tensors = [torch.from_numpy(sample) for sample in samples]
    inputs = pad_sequence([each[:-1] for each in tensors], batch_first=True, padding_value=0)
    targets = pad_sequence([each[1:] for each in tensors], batch_first=True, padding_value=IGNORED_TARGET)
    return Batch((inputs, targets), [hashlib.sha256(sample.tobytes()).hexdigest()[:12] for sample in samples])


def _sample(training: Training, block_size: int, step: int, index: int) -> NDArray[np.int64]:
    generator = np.random.default_rng([training.seed, step, index % training.distinct_samples])
    length = block_size
    if training.dynamic_lengths:
        length = int(generator.integers(min(_SHORTEST, block_size), block_size + 1))
    return generator.integers(0, TOKENS, length + 1, dtype=np.int64)
