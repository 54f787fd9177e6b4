"""A transformers model on the host: its `config.json` is checked, and downscaled by the rule for LitGPT's configs."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from repro.case.variant import Variant
from repro.models import downscale
from repro.models.base import SizedModel
from repro.protocol.job import TOKENS

_SPELLINGS = {
    "n_layer": ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "encoder_layers"),
    "n_embd": ("hidden_size", "n_embd", "d_model", "dim"),
    "n_head": ("num_attention_heads", "n_head", "num_heads", "n_heads", "encoder_attention_heads"),
    "n_query_groups": ("num_key_value_heads",),
    "head_size": ("head_dim", "d_kv"),
    "intermediate_size": ("intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim"),
    "moe_intermediate_size": ("moe_intermediate_size", "shared_expert_intermediate_size"),
    "padded_vocab_size": ("vocab_size",),
    "sliding_window_size": ("sliding_window",),
    "block_size": ("block_size",),
    "n_expert": ("num_local_experts", "num_experts", "n_routed_experts"),
    "n_expert_per_token": ("num_experts_per_tok",),
}
"""For each size that the rule knows, the keys under which the models of transformers have it."""
_FOLLOWERS = {
    "n_layer": ("decoder_layers", "num_decoder_layers"),
    "n_embd": ("word_embed_proj_dim",),
    "n_head": ("decoder_attention_heads",),
    "intermediate_size": ("decoder_ffn_dim",),
}
"""Further keys that take the same value when a size changes."""
_REQUIRED = ("n_layer", "n_embd", "n_head", "padded_vocab_size")
_POSITIONS = ("max_position_embeddings", "n_positions")
_USUAL_SEQUENCE = 512
_LARGEST = {"n_layer": 4096, "n_head": 4096}


@dataclass(frozen=True)
class HuggingFaceModel(SizedModel):
    """A model of transformers with overrides. `SizedModel` documents the methods.

    `overrides` have the model's own keys, and `full` and `sized` have those of the rule.
    """

    config: dict[str, Any]
    """The `config.json`."""

    @classmethod
    def load(cls, variant: Variant, versions: dict[str, str]) -> "HuggingFaceModel":
        name = variant.source.name
        try:
            config = json.loads(variant.source.files[name])
            if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
                raise ValueError("it has no model_type")
            positions = next(filter(None, map((config | variant.config).get, _POSITIONS)), _USUAL_SEQUENCE)
            if config["model_type"].endswith("roberta") and type(positions) is int:  # Its positions begin at 2.
                positions -= 2
            overrides = {"block_size": positions} | _with_own_layer_keys(config, variant.config)
            _sizes(config | overrides | variant.cpu_config)
            return cls(name, overrides, _sizes(config | overrides), config)
        except (ValueError, RecursionError) as error:
            message = f"the config {name} cannot be used: {error}"
            raise variant.overrides.error(message, ("config",), ("hf_model",), ("model",)) from None

    @classmethod
    def learn_sizes(cls, versions: dict[str, str], ask_worker: Callable[[str], str]) -> None:
        """Do nothing, since the sizes come with the case."""

    @property
    def sized(self) -> dict[str, Any]:
        return _sizes(self.config | self.overrides)

    @property
    def depth(self) -> int:
        return int(self.full["n_layer"])

    @property
    def has_experts(self) -> bool:
        return bool(self.full["n_expert"])

    def with_depth(self, layers: int) -> "HuggingFaceModel":
        changes = _with_own_layer_keys(self.config | self.overrides, {"n_layer": min(layers, self.depth)})
        return replace(self, overrides=self.overrides | changes)

    def for_cpu(self, variant: Variant, divisors: set[int]) -> "HuggingFaceModel":
        small = self._downscaled(divisors, downscale.CPU_SIZES)
        stated = _with_own_layer_keys(self.config | small.overrides, variant.cpu_config)
        return replace(small, overrides=small.overrides | stated)

    def gpu_sizes(self, variant: Variant, divisors: set[int]) -> Iterator["HuggingFaceModel"]:
        for factor in downscale.GPU_FACTORS:
            yield self._downscaled(divisors, downscale.reduced_sizes(self.full, factor))

    def estimate(self, variant: Variant) -> tuple[int, int]:
        stacks = 2 if self.config.get("is_encoder_decoder") else 1
        return downscale.estimate_size(self.sized | {"n_layer": stacks * self.sized["n_layer"]}, variant)

    def size_changes(self) -> list[str]:
        return downscale.describe_changes(self.full, self.sized)

    def _downscaled(self, divisors: set[int], target: downscale.TargetSizes) -> "HuggingFaceModel":
        config = self.config | self.overrides
        kinds = config.get("layer_types") or []
        traits = {
            "rotary_percentage": config.get("partial_rotary_factor") or config.get("rotary_pct") or 1.0,
            "sliding_window_indices": kinds,  # The rule keeps a layer of each kind.
            "separate_qkv": True,
            "tp_sizes": divisors,
        }
        small = downscale.downscale(self.full | traits, divisors, target)
        changes = {key: value for size, value in small.items() for key in _keys_of(size, config)}
        changes |= {"layer_types": small["sliding_window_indices"]} if kinds else {}
        return replace(self, overrides=self.overrides | changes)


def _keys_of(size: str, config: dict[str, Any]) -> list[str]:
    """Return the keys under which a config states one of the rule's sizes."""
    return [key for key in (*_SPELLINGS.get(size, ()), *_FOLLOWERS.get(size, ())) if config.get(key)]


def _with_own_layer_keys(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides with a new number of layers, which the flag `n_layers` gives too, under all its keys."""
    layers = next((overrides[key] for key in _SPELLINGS["n_layer"] if key in overrides), None)
    if type(layers) is not int or not 0 < layers <= _LARGEST["n_layer"]:
        return overrides
    changes: dict[str, Any] = dict.fromkeys(_keys_of("n_layer", config), layers)
    if isinstance(kinds := config.get("layer_types"), list):
        changes["layer_types"] = (kinds * layers)[:layers]
    return changes | overrides


def _sizes(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's sizes under the keys of the rule. Raise ValueError if one is missing or makes no sense."""
    sizes: dict[str, Any] = {}
    for size, spellings in _SPELLINGS.items():
        for key in (key for key in spellings if config.get(key) is not None):
            least, most = 0 if size.startswith("n_expert") else 1, _LARGEST.get(size, 2**24)
            if type(config[key]) is not int or not least <= config[key] <= most:
                raise ValueError(f"{key} must be a whole number from {least} to {most} (found {config[key]!r:.40})")
            sizes.setdefault(size, config[key])
        if size in _REQUIRED and size not in sizes:
            raise ValueError(f"it has no {spellings[0]}, which a language model needs; state that under `config`")
    if sizes["padded_vocab_size"] < TOKENS:
        raise ValueError(f"the vocabulary must hold {TOKENS} tokens")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
        raise ValueError("layer_types must be a list of names")
    width, heads = sizes["n_embd"], sizes["n_head"]
    derived = {"head_size": width // heads, "n_query_groups": heads, "intermediate_size": 4 * width}
    return derived | {"n_expert": 0, "n_expert_per_token": 0} | sizes
