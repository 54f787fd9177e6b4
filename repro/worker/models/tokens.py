"""Draws the random tokens that language models train on."""

import hashlib

import numpy as np
import torch

from repro.protocol.job import TOKENS, TrainingConfig

_SHORTEST_SEQUENCE = 10


def draw_sequences(
    training: TrainingConfig, block_size: int, step: int, index: int
) -> tuple[list[torch.Tensor], list[str]]:
    """Return the sequences of one micro-batch, each with one more token as its last target, and their digests."""
    sequences, digests = [], []
    for row in range(index * training.micro_batch_size, (index + 1) * training.micro_batch_size):
        generator = np.random.default_rng([training.seed, step, row % training.distinct_samples])
        length = block_size
        if training.dynamic_lengths:
            length = int(generator.integers(min(_SHORTEST_SEQUENCE, block_size), block_size + 1))
        tokens = generator.integers(0, TOKENS, length + 1, dtype=np.int64)
        sequences.append(torch.from_numpy(tokens))
        digests.append(hashlib.sha256(tokens.tobytes()).hexdigest()[:12])
    return sequences, digests
