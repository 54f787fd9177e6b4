"""Makes a transformer's config small while keeping the traits that trigger bugs. docs/scales.md states the rule.

A config has the keys of LitGPT here. Another family translates its own to those and back.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from repro.case.variant import Variant

_MIN_LAYERS = 2
_LATENT_SIZES = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LAYER_PATTERNS = ("sliding_window_indices", "rope_indices")
"""The keys whose value has one entry for each layer."""


@dataclass(frozen=True)
class TargetSizes:
    """The sizes to aim for. The result is larger wherever a trait would otherwise be lost."""

    width: int
    vocabulary: int
    sequence: int
    head_size: int | None
    """None chooses the smallest that fits."""


CPU_SIZES = TargetSizes(width=64, vocabulary=256, sequence=32, head_size=None)


def reduced_sizes(config: dict[str, Any], factor: int) -> TargetSizes:
    """Return sizes `factor` times narrower and shorter. The head size stays, since it selects the attention kernel."""
    return TargetSizes(
        width=max(CPU_SIZES.width, config["n_embd"] // factor),
        vocabulary=max(CPU_SIZES.vocabulary, config["padded_vocab_size"] // factor**2),
        sequence=max(CPU_SIZES.sequence, config["block_size"] // factor),
        head_size=config["head_size"],
    )


def downscale(config: dict[str, Any], divisors: Collection[int], target: TargetSizes = CPU_SIZES) -> dict[str, Any]:
    """Return the overrides that downscale `config`, whose derived sizes must be filled in.

    A dimension that ranks shard is divisible by each of `divisors` afterwards exactly if it was before, because uneven
    shards trigger bugs of their own.
    """

    def smaller(size: int, aim: int, step: int = 1) -> int:
        alike = (n for n in range(aim, size, step) if _divisibility(n, divisors) == _divisibility(size, divisors))
        return next(alike, size)

    small = _smaller_attention(config, divisors, target) | _fewer_layers(config)
    mlp_ratio = min(4, config["intermediate_size"] / config["n_embd"])
    small["intermediate_size"] = smaller(config["intermediate_size"], max(1, round(mlp_ratio * small["n_embd"])))
    small["padded_vocab_size"] = smaller(config["padded_vocab_size"], target.vocabulary)
    small["block_size"] = min(config["block_size"], target.sequence)
    if window := config.get("sliding_window_size"):
        hides_tokens = window < config["block_size"]
        small["sliding_window_size"] = min(window, small["block_size"] // 4 or 1 if hides_tokens else target.sequence)
    if expert_width := config.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = smaller(expert_width, small["n_embd"] * 3 // 8)
    if (latent := config.get("latent_attention")) and target.head_size is None:
        small["latent_attention"] = latent | {key: smaller(latent[key], size, 2) for key, size in _LATENT_SIZES.items()}
    return small


def first_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Return the overrides that keep only the model's first layers."""
    patterns = {key: value[:layers] for key, value in config.items() if key.endswith("_indices") and value}
    return patterns | {"n_layer": min(layers, config["n_layer"])}


def _divisibility(size: int, divisors: Collection[int]) -> list[bool]:
    return [size % divisor == 0 for divisor in divisors]


def _smaller_attention(config: dict[str, Any], divisors: Collection[int], target: TargetSizes) -> dict[str, Any]:
    """Return the narrowest width and head layout, from the target width up, that has all the original's traits."""

    def traits(width: int, heads: int, groups: int, head_size: int) -> list[Any]:
        sharded_rows = [width, (heads + 2 * groups) * head_size]
        if config.get("separate_qkv"):
            sharded_rows += [heads * head_size, groups * head_size]
        if config.get("norm_qk"):
            is_olmo = config.get("norm_qk_type") == "olmo2"
            sharded_rows += [heads * head_size, groups * head_size] if is_olmo else [head_size]
        rotated = int(config["rotary_percentage"] * head_size)
        kinds = [groups == heads, groups == 1, heads * head_size == width, rotated % 2, rotated == 0]
        kinds += [count % size == 0 for count in (heads, groups) for size in config.get("tp_sizes", ())]
        return [*kinds, *(_divisibility(rows, divisors) for rows in sharded_rows)]

    keys = ("n_embd", "n_head", "n_query_groups", "head_size")
    original = tuple(config[key] for key in keys)
    wanted, full_width = traits(*original), config["n_embd"]
    heads_fill_width = config["n_head"] * config["head_size"] == full_width
    widths = range(target.width, full_width)
    alike = (width for width in widths if _divisibility(width, divisors) == _divisibility(full_width, divisors))
    independent_width = next(alike, full_width)
    for heads, groups, head_size in _head_layouts(target.width, target.head_size):
        width = heads * head_size if heads_fill_width else independent_width
        if width in widths and traits(width, heads, groups, head_size) == wanted:
            return dict(zip(keys, (width, heads, groups, head_size), strict=True))
    return dict(zip(keys, original, strict=True))


@cache
def _head_layouts(width: int, head_size: int | None) -> list[tuple[int, int, int]]:
    """Return candidates for (heads, groups, head size): nearest to `width` first, then small heads, then few groups."""
    sizes, max_heads = ([head_size], 128) if head_size else (list(range(8, 66, 2)), 32)
    candidates = product(range(2, max_heads + 1), range(1, max_heads + 1), sizes)
    layouts = [(heads, groups, size) for heads, groups, size in candidates if heads % groups == 0]
    return sorted(layouts, key=lambda layout: (abs(layout[0] * layout[2] - width), layout[2], layout[1]))


def _fewer_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides that keep one layer of each kind that the model has, and at least two layers."""
    patterns = {key: config[key] for key in _LAYER_PATTERNS if config.get(key)}
    dense = config.get("first_k_dense_replace") or 0
    first_of_kind: dict[tuple[Any, ...], int] = {}
    for layer in range(min(config["n_layer"], max([_MIN_LAYERS, dense + 1, *map(len, patterns.values())]))):
        kind = (layer < dense, *(pattern[layer % len(pattern)] for pattern in patterns.values()))
        first_of_kind.setdefault(kind, layer)
    kept = list(first_of_kind.values())
    if len(kept) < _MIN_LAYERS:
        kept = list(range(min(config["n_layer"], _MIN_LAYERS)))
    small: dict[str, Any] = {key: [pattern[n % len(pattern)] for n in kept] for key, pattern in patterns.items()}
    if dense:
        small["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    return small | {"n_layer": len(kept)}


GPU_FACTORS = (1, 2, 4, 8, 16, 32, 64)
"""How many times narrower and shorter a two-layer model is made, in turn, until its ranks fit on one GPU."""

_SIZE_NAMES = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "n_query_groups": "query groups",
    "intermediate_size": "MLP",
    "moe_intermediate_size": "expert MLP",
    "padded_vocab_size": "vocabulary",
    "block_size": "sequence",
    "sliding_window_size": "window",
}


def describe_changes(full: dict[str, Any], sized: dict[str, Any]) -> list[str]:
    """Return how a config was downscaled, as phrases such as "layers 32 -> 2"."""
    return [
        f"{name} {full[key]} -> {sized[key]}" for key, name in _SIZE_NAMES.items() if full.get(key) != sized.get(key)
    ]


def estimate_size(config: dict[str, Any], variant: Variant) -> tuple[int, int]:
    """Return roughly the number of parameters, and the bytes of a rank that trains the model unsharded."""
    width, layers, vocabulary = config["n_embd"], config["n_layer"], config["padded_vocab_size"]
    hidden = config.get("moe_intermediate_size") or config["intermediate_size"]
    attention = (2 * config["n_head"] + 2 * config["n_query_groups"]) * config["head_size"]
    parameters = width * (2 * vocabulary + layers * (attention + 3 * hidden * max(1, config["n_expert"])))
    per_token = layers * (20 * width + 8 * hidden * max(1, config["n_expert_per_token"])) + 8 * vocabulary
    if config.get("attention_logit_softcapping"):  # There is no fused kernel, so the attention scores are kept.
        per_token += 4 * layers * config["n_head"] * config["block_size"]
    tokens = variant.resolved_flags.training.micro_batch_size * config["block_size"]
    # The five copies are the weights, the gradients, AdamW's two moments and a communication bucket.
    return parameters, (4 if variant.dtype == "float32" else 2) * (5 * parameters + tokens * per_token)
