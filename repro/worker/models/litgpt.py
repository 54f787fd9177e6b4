"""The adapter for LitGPT models, and the list of the installed LitGPT's configs."""

import dataclasses
import hashlib
import json
import zlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from litgpt.config import Config, name_to_config
from litgpt.model import GPT, Block
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from repro.protocol.io import write_text
from repro.protocol.job import TOKENS, TrainingConfig
from repro.protocol.shards import ShardSpec
from repro.worker.models.base import Batch, LocalShard, ModelAdapter, local_tensor

_HALF_WIDTH = 0.02 * 3**0.5
"""Uniform values within this distance of 0 have LitGPT's standard deviation of 0.02."""
_CHUNK = 1 << 22
_IGNORED_TARGET = -1
_SHORTEST_SEQUENCE = 10


class LitGpt(ModelAdapter):
    """A LitGPT model that trains on random tokens, as in Thunder's benchmark."""

    blocks = (Block,)
    package = "litgpt"

    def build(self, device: torch.device) -> GPT:
        self._config = Config.from_name(self.job.model.name, **self.job.model.config)
        self.may_choose = bool(self._config.n_expert)
        with device:
            model = GPT(self._config)
        if self.job.model.tie_embeddings:
            model.transformer.wte.weight = model.lm_head.weight
        return model.to(dtype=self.dtype)

    def batch(self, step: int, index: int) -> Batch:
        training = self.job.training
        rows = range(index * training.micro_batch_size, (index + 1) * training.micro_batch_size)
        samples = [_sample(training, self._config.block_size, step, row) for row in rows]
        sequences = [torch.from_numpy(sample) for sample in samples]
        inputs = pad_sequence([tokens[:-1] for tokens in sequences], batch_first=True, padding_value=0)
        targets = pad_sequence([tokens[1:] for tokens in sequences], batch_first=True, padding_value=_IGNORED_TARGET)
        return Batch((inputs, targets), [hashlib.sha256(sample.tobytes()).hexdigest()[:12] for sample in samples])

    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return module(batch.data[0].to(self.device)).flatten(0, 1)

    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(output, batch.data[1].to(self.device).flatten(), ignore_index=_IGNORED_TARGET)

    def outer_units(self, model: GPT) -> list[torch.nn.Module]:
        if self.job.model.tie_embeddings:  # Tied weights must share a unit, which is the root.
            return [model.transformer.ln_f]
        return [model.lm_head, model.transformer.wte, model.transformer.ln_f]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def initialize(self, model: GPT) -> None:
        """Initialize every tensor. LitGPT leaves norms and buffers as uninitialized memory, which no run can repeat."""
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(1 if name.endswith("weight") else 0)
        tables = _initial_buffers(model)
        for name, buffer in model.named_buffers():
            buffer.copy_(tables.get(name, torch.zeros(())))
        model.apply(model._init_weights)

    def load_start(self, model: GPT, parameters: list[LocalShard], buffers: list[LocalShard]) -> None:
        """Overwrite the shards in place, so that a compiled model stays valid and no rank holds a whole tensor."""
        dtype, seed = getattr(torch, self.job.shared_start_dtype), self.job.training.seed
        for shard in parameters:
            for begin in range(0, len(shard.spec.indices), _CHUNK):
                values = _initial_values(shard.spec, seed, shard.spec.indices[begin : begin + _CHUNK])
                local_tensor(shard.tensor).view(-1)[begin : begin + len(values)] = values.to(dtype)
        tables = _initial_buffers(model)
        for shard in buffers:
            local_tensor(shard.tensor).copy_(tables.get(shard.spec.name, torch.zeros(())).to(dtype))


def _initial_buffers(model: GPT) -> dict[str, torch.Tensor]:
    """Return the buffers that do not start at zero, which are the RoPE tables."""
    cos, sin = model.rope_cache(device=torch.device("cpu"))
    return {"cos": cos, "sin": sin}


def _initial_values(spec: ShardSpec, seed: int, indices: range) -> torch.Tensor:
    """Return shared initial weights, which depend only on the seed, the tensor's name and the logical index."""
    bits = np.random.PCG64([seed, zlib.crc32(spec.name.encode())])
    bits.advance(indices.start)  # Each element takes one draw.
    values = (np.random.Generator(bits).random(len(indices)) * 2 - 1) * _HALF_WIDTH
    is_norm_weight = len(spec.shape) == 1 and spec.name.endswith("weight")
    return torch.from_numpy(values + (1.0 if is_norm_weight else 0.0))


def _sample(training: TrainingConfig, block_size: int, step: int, index: int) -> NDArray[np.int64]:
    """Return the tokens of sample `index` of a step's global batch, with one more at the end as the last target."""
    generator = np.random.default_rng([training.seed, step, index % training.distinct_samples])
    length = block_size
    if training.dynamic_lengths:
        length = int(generator.integers(min(_SHORTEST_SEQUENCE, block_size), block_size + 1))
    return generator.integers(0, TOKENS, length + 1, dtype=np.int64)


def write_catalogue(path: Path) -> None:
    """Write the installed LitGPT's configs as JSON for the host, which cannot import LitGPT."""
    fields = [field for field in dataclasses.fields(Config) if field.name not in ("name", "hf_config")]
    defaults = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    models = []
    for name, config in name_to_config.items():
        hub = config.get("hf_config", {})
        aliases = [hub["name"], f"{hub['org']}/{hub['name']}"] if "org" in hub else []
        entry = {
            "aliases": [alias for alias in aliases if alias != name],
            "config": {key: value for key, value in config.items() if key in defaults},
        }
        models.append(f"{json.dumps(name)}: {json.dumps(entry)}")
    # One model to a line keeps the diff between two releases readable.
    head = f'"litgpt": {json.dumps(version("litgpt"))},\n"defaults": {json.dumps(defaults)}'
    write_text(path, "{\n" + head + ',\n"models": {\n' + ",\n".join(models) + "\n}}\n")
