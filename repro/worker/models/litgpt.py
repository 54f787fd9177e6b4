"""The adapter for LitGPT models, and the list of the installed LitGPT's configs."""

import dataclasses
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from litgpt.config import Config, name_to_config
from litgpt.model import GPT, Block
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from repro.protocol.io import write_text
from repro.worker.models.base import Batch, LocalShard, ModelAdapter, local_tensor
from repro.worker.models.shared_start import load_shared_start
from repro.worker.models.tensor_parallel import Style, apply_plan
from repro.worker.models.tokens import draw_sequences

_STYLES: dict[str, Style] = {
    r".*\.mlp\.(.*\.)?fc(_[12])?": "colwise",
    r".*\.mlp\.(.*\.)?proj": "rowwise",
    r".*\.attn\.(attn|qkv)|lm_head": "colwise_gather",
    r".*\.attn\.proj|transformer\.wte": "rowwise_split",
}
"""The plan of tensor parallelism. LitGPT fuses queries, keys and values, so every rank computes all the heads."""
_IGNORED_TARGET = -1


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
        sequences, digests = draw_sequences(self.job.training, self._config.block_size, step, index)
        inputs = pad_sequence([tokens[:-1] for tokens in sequences], batch_first=True, padding_value=0)
        targets = pad_sequence([tokens[1:] for tokens in sequences], batch_first=True, padding_value=_IGNORED_TARGET)
        return Batch((inputs, targets), digests)

    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return module(batch.data[0].to(self.device)).flatten(0, 1)

    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(output, batch.data[1].to(self.device).flatten(), ignore_index=_IGNORED_TARGET)

    def parallelize(self, model: GPT, mesh: Any) -> None:
        names = [name for name, _ in model.named_modules()]
        plan = {name: style for name in names for pattern, style in _STYLES.items() if re.fullmatch(pattern, name)}
        apply_plan(model, mesh, plan, self.blocks, self.job.sharding.sequence_parallel)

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
        for shard in parameters:
            is_norm_weight = len(shard.spec.shape) == 1 and shard.spec.name.endswith("weight")
            load_shared_start(shard, self.job, mean=1.0 if is_norm_weight else 0.0)
        tables, dtype = _initial_buffers(model), getattr(torch, self.job.shared_start_dtype)
        for shard in buffers:
            local_tensor(shard.tensor).copy_(tables.get(shard.spec.name, torch.zeros(())).to(dtype))


def _initial_buffers(model: GPT) -> dict[str, torch.Tensor]:
    """Return the buffers that do not start at zero, which are the RoPE tables."""
    cos, sin = model.rope_cache(device=torch.device("cpu"))
    return {"cos": cos, "sin": sin}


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
