"""LitGPT configs on the host: overrides as people type them, and the sizes that LitGPT derives."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from repro.protocol.job import TOKENS
from repro.utils.text import suggest

TIE = "tie_embeddings"
"""Not a field of LitGPT's config, but set beside them."""

_SIZES = (
    *("n_embd", "head_size", "block_size", "sliding_window_size"),
    *("intermediate_size", "moe_intermediate_size", "vocab_size", "padded_vocab_size", "padding_multiple"),
)
_LATENT_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")


def _whole(value: Any, least: int = 1, most: int = 2**24) -> bool:
    return type(value) is int and least <= value <= most


_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_SIZES, (f"a whole number from 1 to {2**24}", _whole)),
    **dict.fromkeys(
        ("n_layer", "n_head", "n_query_groups"), ("a whole number from 1 to 4096", lambda value: _whole(value, 1, 4096))
    ),
    "first_k_dense_replace": ("a whole number", lambda value: _whole(value, 0)),
    **dict.fromkeys(
        ("sliding_window_indices", "rope_indices"),
        ("a list of 0s and 1s", lambda value: isinstance(value, list) and all(_whole(each, 0, 1) for each in value)),
    ),
    "latent_attention": (
        f"the sizes {', '.join(_LATENT_SIZES)}",
        lambda value: isinstance(value, dict) and all(_whole(value.get(key)) for key in _LATENT_SIZES),
    ),
}
"""What the keys that the host computes with must be."""


class ConfigError(Exception):
    """`keys` are those to blame, the likeliest first."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def typed(value: Any) -> Any:
    """Scalars arrive as text, and no schema knows these keys' types."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        for number in (int, float):
            with contextlib.suppress(ValueError, OverflowError):
                if math.isfinite(number(value)):
                    return number(value)
    return value


def check_overrides(overrides: dict[str, Any], defaults: dict[str, Any]) -> None:
    for key, value in overrides.items():
        if key not in defaults:
            raise ConfigError(f"unknown config key '{key}'; {suggest(key, [*defaults, TIE])}", key)
        default = defaults[key]
        if value is None and default is None:
            continue
        wanted, fits = _SHAPES.get(key, ("", None))
        if fits and not fits(value):
            raise ConfigError(f"{key} must be {wanted} (found {value!r})", key)
        if default is not None and _kind(value) != _kind(default):
            raise ConfigError(f"{key} must be {_kind(default)} (found {value!r})", key)


def _kind(value: Any) -> str:
    return {bool: "true or false", int: "a number", float: "a number", str: "text"}.get(type(value), "something else")


def with_derived_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with the sizes that it leaves to LitGPT filled in."""
    width, heads = config["n_embd"], config["n_head"]
    if config["head_size"] is None and width % heads:
        raise ConfigError(f"n_embd {width} is not a multiple of n_head {heads}", "n_embd", "n_head")
    multiple = config["padding_multiple"]
    derived = {
        "head_size": width // heads,
        "n_query_groups": heads,
        "intermediate_size": 4 * width,
        "padded_vocab_size": -(-config["vocab_size"] // multiple) * multiple,
    }
    full = config | {key: value for key, value in derived.items() if config[key] is None}
    if heads % full["n_query_groups"]:
        message = f"n_head {heads} is not a multiple of n_query_groups {full['n_query_groups']}"
        raise ConfigError(message, "n_query_groups", "n_head")
    if full["padded_vocab_size"] < TOKENS:
        raise ConfigError(f"the vocabulary must hold {TOKENS} tokens", "padded_vocab_size", "vocab_size")
    return full
