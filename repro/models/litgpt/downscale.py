"""Shrinks a LitGPT config and keeps the traits that trigger bugs. docs/scales.md gives the rule."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

_LAYERS = 2
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LAYER_PATTERNS = ("sliding_window_indices", "rope_indices")


@dataclass(frozen=True)
class TargetSizes:
    """The sizes to aim for."""

    width: int
    vocabulary: int
    sequence: int
    head_size: int | None
    """None for the smallest that fits."""


CPU = TargetSizes(width=64, vocabulary=256, sequence=32, head_size=None)


def reduced(config: dict[str, Any], factor: int) -> TargetSizes:
    """`factor` times narrower and shorter. The head size stays, since it selects a GPU's attention kernel."""
    return TargetSizes(
        width=max(CPU.width, config["n_embd"] // factor),
        vocabulary=max(CPU.vocabulary, config["padded_vocab_size"] // factor**2),
        sequence=max(CPU.sequence, config["block_size"] // factor),
        head_size=config["head_size"],
    )


def downscale(config: dict[str, Any], divisors: Collection[int], target: TargetSizes = CPU) -> dict[str, Any]:
    """The overrides that shrink `config`, whose derived sizes are filled in.

    A dimension that ranks split divides by each of `divisors` afterwards exactly if it did before.
    """

    def smaller(size: int, aim: int, step: int = 1) -> int:
        return next((n for n in range(aim, size, step) if _divides(n, divisors) == _divides(size, divisors)), size)

    small = _attention(config, divisors, target) | _layers(config)
    growth = min(4, config["intermediate_size"] / config["n_embd"])
    small["intermediate_size"] = smaller(config["intermediate_size"], max(1, round(growth * small["n_embd"])))
    small["padded_vocab_size"] = smaller(config["padded_vocab_size"], target.vocabulary)
    small["block_size"] = min(config["block_size"], target.sequence)
    if window := config.get("sliding_window_size"):
        hides_tokens = window < config["block_size"]
        small["sliding_window_size"] = min(window, small["block_size"] // 4 or 1 if hides_tokens else target.sequence)
    if expert_width := config.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = smaller(expert_width, small["n_embd"] * 3 // 8)
    if (latent := config.get("latent_attention")) and target.head_size is None:
        small["latent_attention"] = latent | {key: smaller(latent[key], size, 2) for key, size in _LATENT.items()}
    return small


def _divides(size: int, divisors: Collection[int]) -> list[bool]:
    return [size % divisor == 0 for divisor in divisors]


def _attention(config: dict[str, Any], divisors: Collection[int], target: TargetSizes) -> dict[str, Any]:
    """The narrowest width and head layout, from the target width up, that has all of the original's traits."""

    def traits(width: int, heads: int, groups: int, size: int) -> list[Any]:
        rows = [width, (heads + 2 * groups) * size]
        if config.get("norm_qk"):
            rows += [heads * size, groups * size] if config.get("norm_qk_type") == "olmo2" else [size]
        rotated = int(config["rotary_percentage"] * size)
        kinds = [groups == heads, groups == 1, heads * size == width, rotated % 2, rotated == 0]
        return [*kinds, *(_divides(each, divisors) for each in rows)]

    keys = ("n_embd", "n_head", "n_query_groups", "head_size")
    original = tuple(config[key] for key in keys)
    wanted = traits(*original)
    full_width, tight = original[0], original[1] * original[3] == original[0]
    fitting = (n for n in range(target.width, full_width) if _divides(n, divisors) == _divides(full_width, divisors))
    free_width = next(fitting, full_width)
    for heads, groups, size in _head_layouts(target.width, target.head_size):
        width = heads * size if tight else free_width
        if target.width <= width < full_width and traits(width, heads, groups, size) == wanted:
            return dict(zip(keys, (width, heads, groups, size), strict=True))
    return dict(zip(keys, original, strict=True))


@cache
def _head_layouts(width: int, head_size: int | None) -> list[tuple[int, int, int]]:
    """(heads, groups, head size). First by nearness to `width`, then by small heads, then by few groups."""
    sizes, most = ([head_size], 128) if head_size else (list(range(8, 66, 2)), 32)
    layouts = [(h, g, size) for h, g, size in product(range(2, most + 1), range(1, most + 1), sizes) if h % g == 0]
    return sorted(layouts, key=lambda layout: (abs(layout[0] * layout[2] - width), layout[2], layout[1]))


def _layers(config: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind that the model has, and at least two."""
    patterns = {key: config[key] for key in _LAYER_PATTERNS if config.get(key)}
    dense = config.get("first_k_dense_replace") or 0
    first_of_kind: dict[tuple[Any, ...], int] = {}
    for layer in range(min(config["n_layer"], max([_LAYERS, dense + 1, *map(len, patterns.values())]))):
        kind = (layer < dense, *(pattern[layer % len(pattern)] for pattern in patterns.values()))
        first_of_kind.setdefault(kind, layer)
    kept = list(first_of_kind.values())
    if len(kept) < _LAYERS:
        kept = list(range(min(config["n_layer"], _LAYERS)))
    small: dict[str, Any] = {key: [pattern[n % len(pattern)] for n in kept] for key, pattern in patterns.items()}
    if dense:
        small["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    return small | {"n_layer": len(kept)}


def first_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Return the overrides that keep only the model's first layers."""
    patterns = {key: value[:layers] for key, value in config.items() if key.endswith("_indices") and value}
    return patterns | {"n_layer": min(layers, config["n_layer"])}
