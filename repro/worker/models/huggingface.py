"""The adapter for the causal, masked and sequence-to-sequence language models of transformers."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from repro.protocol.job import TOKENS
from repro.worker.models.base import Batch, LocalShard, ModelAdapter, local_tensor
from repro.worker.models.shared_start import load_shared_start
from repro.worker.models.tensor_parallel import Style, apply_plan
from repro.worker.models.tokens import draw_sequences
from repro.worker.rank_log import Unsupported

_IGNORED_TARGET = -100
_MASK_TOKEN, _MASK_EVERY = TOKENS - 1, 6
_OWN_KEYS = ("block_size", "n_layer", "attn_implementation")
"""The keys of a case's `config` that a model's own config need not have."""
_UNUSED_KEYS = ("auto_map", "quantization_config", "torch_dtype", "dtype", "transformers_version")
_STYLES: dict[str, Style] = {
    "colwise": "colwise",
    "rowwise": "rowwise",
    "colwise_rep": "colwise_gather",
    "colwise_gather_output": "colwise_gather",
    "rowwise_rep": "rowwise_split",
    "rowwise_split_input": "rowwise_split",
    "embedding_rowwise": "rowwise_split",
    "replicated_with_grad_allreduce": "shared_by_heads",
}
"""Our style for each name that the releases of transformers have in their plans."""


class HuggingFace(ModelAdapter):
    """A model that transformers builds from its config alone, with its own code only, and trains on random tokens."""

    package = "transformers"

    def build(self, device: torch.device) -> torch.nn.Module:
        self._config = config = self._make_config()
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        self._task = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if is_masked else "CausalLM"
        if type(config) not in (auto_class := getattr(transformers, f"AutoModelFor{self._task}"))._model_mapping:
            raise Unsupported(f"transformers has no language model of the type {config.model_type}")
        torch.manual_seed(self.job.training.seed)
        attention = self.job.model.config.get("attn_implementation")
        with device:
            model = auto_class.from_config(config, trust_remote_code=False, attn_implementation=attention)
        for parameter in model.parameters():  # As in `from_pretrained`, buffers such as RoPE's frequencies keep theirs.
            parameter.data = parameter.data.to(self.dtype)
        self.blocks = tuple({type(layer) for layer in _layers(model)})
        return model.train()

    def _make_config(self) -> Any:
        spec = self.job.model
        fields = {key: value for key, value in json.loads(self.job.files[spec.name]).items() if key not in _UNUSED_KEYS}
        if (model_type := fields.pop("model_type")) not in transformers.CONFIG_MAPPING:
            raise Unsupported(f"transformers {transformers.__version__} has no {model_type!r}, and no remote code runs")
        as_published = transformers.AutoConfig.for_model(model_type, **fields)
        overrides = {key: value for key, value in spec.config.items() if key in fields or key not in _OWN_KEYS}
        if unknown := [key for key in overrides if key not in fields and not hasattr(as_published, key)]:
            raise Unsupported(f"the config of {model_type} has no key '{unknown[0]}'")
        fields |= overrides | ({"tie_word_embeddings": True} if spec.tie_embeddings else {})
        for key, token in fields.items():  # A special token must lie in a downscaled vocabulary too.
            if key.endswith("_token_id") and isinstance(token, int):
                fields[key] = min(token, fields["vocab_size"] - 1)
        return transformers.AutoConfig.for_model(model_type, **fields | {"use_cache": False})

    def batch(self, step: int, index: int) -> Batch:
        self.seed_draws(step, index)
        sequences, digests = draw_sequences(self.job.training, self.job.model.config["block_size"], step, index)
        tokens = pad_sequence([sequence[:-1] for sequence in sequences], batch_first=True)
        targets = pad_sequence([sequence[1:] for sequence in sequences], True, _IGNORED_TARGET)
        is_token = targets != _IGNORED_TARGET
        inputs = {"input_ids": tokens} | ({"attention_mask": is_token.long()} if not is_token.all() else {})
        if self._task == "Seq2SeqLM":
            inputs |= {"input_ids": tokens.where(~is_token, TOKENS - 1 - tokens), "decoder_input_ids": tokens}
        elif self._task == "MaskedLM":  # Every sample has as many masks, so that all weigh the same in any batch.
            is_masked = is_token & (torch.arange(tokens.shape[1]) % _MASK_EVERY == 0)
            inputs["input_ids"], targets = (
                tokens.where(~is_masked, _MASK_TOKEN),
                tokens.where(is_masked, _IGNORED_TARGET),
            )
        return Batch((inputs, targets), digests)

    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        with self.watching_forward():
            return module(**{name: tensor.to(self.device) for name, tensor in batch.data[0].items()})["logits"]

    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        logits = output.flatten(0, 1).to(torch.promote_types(output.dtype, torch.float32))
        return cross_entropy(logits, batch.data[1].to(self.device).flatten(), ignore_index=_IGNORED_TARGET)

    def parallelize(self, model: Any, mesh: Any) -> None:
        """Apply the model's own plan with PyTorch's styles, since transformers applies it only as it loads weights."""
        config, prefix = self._config, model.base_model_prefix
        in_base = {f"{prefix}.{key}": name for key, name in (getattr(config, "base_model_tp_plan", None) or {}).items()}
        if not in_base:
            version = transformers.__version__
            raise Unsupported(f"transformers {version} has no plan of tensor parallelism for {config.model_type}")
        patterns = in_base | (getattr(model, "_tp_plan", None) or {})
        if unknown := set(patterns.values()) - _STYLES.keys():
            raise Unsupported(f"the plan of {config.model_type} has the style '{min(unknown)}', which is not supported")
        splits_heads = any(re.search(r"att.*\.", key) and name == "colwise" for key, name in patterns.items())
        for key in ("num_attention_heads", "num_key_value_heads") if splits_heads else ():
            if (heads := getattr(config, key, None) or 0) % mesh.size():
                raise Unsupported(f"tp_size {mesh.size()} does not divide the model's {key}, which is {heads}")
        by_module = {name: patterns.get(re.sub(r"\.\d+\.", ".*.", name)) for name, _ in model.named_modules()}
        plan = {name: _STYLES[style] for name, style in by_module.items() if style}
        apply_plan(model, mesh, plan, self.blocks, self.job.sharding.sequence_parallel)

    def initialize(self, model: torch.nn.Module) -> None:
        """Give every tensor finite values. Only a job that measures memory and time begins on the meta device."""
        for parameter in model.parameters():
            local_tensor(parameter).normal_(0.0, 0.02)
        for buffer in model.buffers():
            buffer.zero_()

    def share_start(self, model: torch.nn.Module) -> None:
        for parameter in model.parameters():
            parameter.detach().copy_(parameter.detach().to(getattr(torch, self.job.shared_start_dtype)))

    def load_start(self, model: torch.nn.Module, parameters: list[LocalShard], buffers: list[LocalShard]) -> None:
        """Overwrite the matrices, which each release of transformers draws in its own way. Vectors are constants."""
        for shard in parameters:
            if len(shard.spec.shape) > 1:
                load_shared_start(shard, self.job)


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the members of the outermost lists of modules, which are the transformer's blocks."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child)
