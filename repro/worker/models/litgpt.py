"""A LitGPT model on random tokens, as Thunder's benchmark trains it.

Random token batches. The global batch does not depend on how ranks and micro-steps divide it.
"""

from __future__ import annotations

import hashlib
import zlib

import numpy as np
import torch
from litgpt.config import Config
from litgpt.model import GPT, Block
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from repro.protocol.job import TOKENS, TrainingConfig
from repro.protocol.records import ShardSpec
from repro.worker.models.base import Batch, Held, Task

_HALF_WIDTH = 0.02 * 3**0.5
"""Uniform values with LitGPT's standard deviation of 0.02."""
_CHUNK = 1 << 22


class LitGpt(Task):
    blocks = (Block,)
    package = "litgpt"

    def build(self, device: torch.device) -> GPT:
        spec = self.job.model
        self._config = Config.from_name(spec.name, **spec.config)
        with device:
            model = GPT(self._config)
        if spec.tie_embeddings:
            model.transformer.wte.weight = model.lm_head.weight
        return model.to(dtype=getattr(torch, str(spec.dtype)))

    def batch(self, step: int, index: int) -> Batch:
        return micro_batch(self.job.training, self._config.block_size, step, index)

    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return module(batch.data[0].to(self.device)).flatten(0, 1)

    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(output, batch.data[1].to(self.device).flatten(), ignore_index=IGNORED_TARGET)

    def outer_units(self, model: GPT) -> list[torch.nn.Module]:
        tied = self.job.model.tie_embeddings  # A tied pair must share a unit, the root.
        return [*(() if tied else (model.lm_head, model.transformer.wte)), model.transformer.ln_f]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def initialize(self, model: GPT) -> None:
        """LitGPT's own initializer leaves norms and buffers as uninitialized memory, which no run could repeat."""
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(1 if name.endswith("weight") else 0)
        tables = _initial_buffers(model)
        for name, buffer in model.named_buffers():
            buffer.copy_(tables.get(name, torch.zeros(())))
        model.apply(model._init_weights)

    def load_start(self, model: GPT, parameters: Held, buffers: Held) -> None:
        """Overwrite the shards in place, so that a compiled model stays valid and no rank holds a whole one."""
        dtype = getattr(torch, self.job.shared_start_dtype)
        for piece, local in parameters:
            for begin in range(0, piece.count, _CHUNK):
                count = min(_CHUNK, piece.count - begin)
                local.view(-1)[begin : begin + count] = _values(piece, self.job.training.seed, begin, count).to(dtype)
        tables = _initial_buffers(model)
        for piece, local in buffers:
            local.copy_(tables.get(piece.name, torch.zeros(())).to(dtype))


def _initial_buffers(model: GPT) -> dict[str, torch.Tensor]:
    """The buffers that do not start at zero: the RoPE tables."""
    cos, sin = model.rope_cache(device=torch.device("cpu"))
    return {"cos": cos, "sin": sin}


def _values(piece: ShardSpec, seed: int, begin: int, count: int) -> torch.Tensor:
    """They depend on nothing but the seed, the tensor's name and the element's index."""
    bits = np.random.PCG64([seed, zlib.crc32(piece.name.encode())])
    bits.advance(piece.offset + begin)  # One draw is one element.
    values = (np.random.Generator(bits).random(count) * 2 - 1) * _HALF_WIDTH
    is_norm = len(piece.shape) == 1 and piece.name.endswith("weight")
    return torch.from_numpy(values + is_norm)


IGNORED_TARGET = -1
_SHORTEST = 10


def micro_batch(training: TrainingConfig, block_size: int, step: int, index: int) -> Batch:
    """Its data are the inputs and the targets."""
    first = index * training.micro_batch_size
    samples = [_sample(training, block_size, step, first + row) for row in range(training.micro_batch_size)]
    tensors = [torch.from_numpy(sample) for sample in samples]
    inputs = pad_sequence([each[:-1] for each in tensors], batch_first=True, padding_value=0)
    targets = pad_sequence([each[1:] for each in tensors], batch_first=True, padding_value=IGNORED_TARGET)
    return Batch((inputs, targets), [hashlib.sha256(sample.tobytes()).hexdigest()[:12] for sample in samples])


def _sample(training: TrainingConfig, block_size: int, step: int, index: int) -> NDArray[np.int64]:
    generator = np.random.default_rng([training.seed, step, index % training.distinct_samples])
    length = block_size
    if training.dynamic_lengths:
        length = int(generator.integers(min(_SHORTEST, block_size), block_size + 1))
    return generator.integers(0, TOKENS, length + 1, dtype=np.int64)
