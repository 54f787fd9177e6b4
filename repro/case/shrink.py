"""Scale `cpu`: shrinks a LitGPT config and keeps the traits that trigger bugs. docs/scales.md gives the rule."""

from collections.abc import Collection
from functools import cache
from itertools import product
from typing import Any

_LAYERS = 2
_WIDTH = 64
_VOCABULARY = 256
_SEQUENCE = 32
_WINDOW = 8
_EXPERT_WIDTH = 24
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LAYER_PATTERNS = ("sliding_window_indices", "rope_indices")


def shrink(config: dict[str, Any], divisors: Collection[int]) -> dict[str, Any]:
    """The overrides that shrink `config`, whose derived sizes are filled in.

    A dimension that ranks split divides by each of `divisors` afterwards exactly if it did before.
    """

    def smaller(size: int, target: int, step: int = 1) -> int:
        return next((n for n in range(target, size, step) if _divides(n, divisors) == _divides(size, divisors)), size)

    small = _attention(config, divisors) | _layers(config)
    growth = min(4, config["intermediate_size"] / config["n_embd"])
    small["intermediate_size"] = smaller(config["intermediate_size"], max(1, round(growth * small["n_embd"])))
    small["padded_vocab_size"] = smaller(config["padded_vocab_size"], _VOCABULARY)
    small["block_size"] = min(config["block_size"], _SEQUENCE)
    if window := config.get("sliding_window_size"):
        hides_tokens = window < config["block_size"]
        small["sliding_window_size"] = min(window, _WINDOW if hides_tokens else _SEQUENCE)
    if expert_width := config.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = smaller(expert_width, _EXPERT_WIDTH)
    if latent := config.get("latent_attention"):
        small["latent_attention"] = latent | {key: smaller(latent[key], size, 2) for key, size in _LATENT.items()}
    return small


def _divides(size: int, divisors: Collection[int]) -> list[bool]:
    return [size % divisor == 0 for divisor in divisors]


def _attention(config: dict[str, Any], divisors: Collection[int]) -> dict[str, Any]:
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
    fitting = (n for n in range(_WIDTH, full_width) if _divides(n, divisors) == _divides(full_width, divisors))
    free_width = next(fitting, full_width)
    for heads, groups, size in _head_layouts():
        width = heads * size if tight else free_width
        if _WIDTH <= width < full_width and traits(width, heads, groups, size) == wanted:
            return dict(zip(keys, (width, heads, groups, size), strict=True))
    return dict(zip(keys, original, strict=True))


@cache
def _head_layouts() -> list[tuple[int, int, int]]:
    """(heads, groups, head size). Those nearest to 8 heads of size 8 come first, and among those the fewest groups."""
    layouts = [(h, g, size) for h, g, size in product(range(2, 33), range(1, 33), range(8, 66, 2)) if h % g == 0]
    return sorted(layouts, key=lambda layout: (abs(layout[0] * layout[2] - _WIDTH), layout[2], layout[1]))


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
