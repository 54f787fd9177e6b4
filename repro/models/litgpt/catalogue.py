"""The named configs of a LitGPT release, and the rules that a config must obey, without importing LitGPT.

The worker writes a catalogue from an installed LitGPT. Those of the shipped stacks are committed beside their locks.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.case.variant import TIE_EMBEDDINGS
from repro.models.base import ask_worker
from repro.protocol.io import write_text
from repro.protocol.job import TOKENS
from repro.stack.interpreter import Interpreter
from repro.stack.spec import Stack
from repro.utils import paths
from repro.utils.cache import cache_part, used
from repro.utils.errors import CannotRun
from repro.utils.text import suggest

_SIZE_KEYS = (
    *("n_embd", "head_size", "block_size", "sliding_window_size"),
    *("intermediate_size", "moe_intermediate_size", "vocab_size", "padded_vocab_size", "padding_multiple"),
)
_LATENT_SIZE_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
_TYPE_NAMES = {bool: "true or false", int: "a number", float: "a number", str: "text"}


def _is_whole(value: Any, least: int = 1, most: int = 2**24) -> bool:
    return type(value) is int and least <= value <= most


_REQUIREMENTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_SIZE_KEYS, (f"a whole number from 1 to {2**24}", _is_whole)),
    **dict.fromkeys(
        ("n_layer", "n_head", "n_query_groups"),
        ("a whole number from 1 to 4096", lambda value: _is_whole(value, 1, 4096)),
    ),
    "first_k_dense_replace": ("a whole number", lambda value: _is_whole(value, 0)),
    **dict.fromkeys(
        ("sliding_window_indices", "rope_indices"),
        ("a list of 0s and 1s", lambda value: isinstance(value, list) and all(_is_whole(bit, 0, 1) for bit in value)),
    ),
    "latent_attention": (
        f"the sizes {', '.join(_LATENT_SIZE_KEYS)}",
        lambda value: isinstance(value, dict) and all(_is_whole(value.get(key)) for key in _LATENT_SIZE_KEYS),
    ),
}
"""For each key that the host computes with: what its value must be, in words and as a test."""


class ConfigError(Exception):
    """A config that LitGPT cannot build. `keys` are the keys that may be at fault, the likeliest first."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


@dataclass(frozen=True)
class Catalogue:
    """Every named config of one LitGPT release."""

    litgpt: str
    """The version of that release."""
    defaults: dict[str, Any]
    """The default of every field of `litgpt.Config`."""
    models: dict[str, dict[str, Any]]
    """By name: the model's `aliases`, and the fields of its `config` that differ from the defaults."""

    @classmethod
    def read(cls, path: Path) -> "Catalogue":
        """Read a catalogue that the worker wrote."""
        try:
            return cls(**json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise CannotRun(f"{path} is damaged ({error}); delete it, or renew it with `repro lock`") from None

    def find(self, name: str) -> str:
        """Return LitGPT's own spelling of a name, which may have an organisation and be in any letter case."""
        spellings = {alias: model for model, entry in reversed(self.models.items()) for alias in entry["aliases"]}
        spellings |= {model: model for model in self.models}
        model = spellings.get(name) or {key.casefold(): model for key, model in spellings.items()}.get(name.casefold())
        if model is None:
            raise ValueError(f"unknown model '{name}' in LitGPT {self.litgpt}; {suggest(name, spellings)}")
        return model

    def config(self, model: str) -> dict[str, Any]:
        """Return the whole config of a model, given in LitGPT's own spelling."""
        return {**self.defaults, **self.models[model]["config"]}

    def check_overrides(self, overrides: dict[str, Any]) -> None:
        """Raise ConfigError for a key that this release lacks, or for a value of the wrong type or range."""
        for key, value in overrides.items():
            if key not in self.defaults:
                raise ConfigError(f"unknown config key '{key}'; {suggest(key, [*self.defaults, TIE_EMBEDDINGS])}", key)
            default = self.defaults[key]
            if value is None and default is None:
                continue
            requirement, is_met = _REQUIREMENTS.get(key, ("", None))
            if is_met and not is_met(value):
                raise ConfigError(f"{key} must be {requirement} (found {value!r})", key)
            wanted_type, given_type = (_TYPE_NAMES.get(type(side), "something else") for side in (default, value))
            if default is not None and given_type != wanted_type:
                raise ConfigError(f"{key} must be {wanted_type} (found {value!r})", key)


def with_derived_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the sizes filled in that LitGPT derives where they are None."""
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


def known_catalogue(stack: Stack | None, litgpt: str | None) -> Catalogue | None:
    """Return the catalogue of a LitGPT release, if one lies beside the stack's lock, is cached or was shipped."""
    if litgpt is None:
        return None
    beside_lock = [stack.catalogue_path] if stack else []
    candidates = [*beside_lock, cache_path(litgpt), *sorted(paths.LOCKS.glob("*.models.json"))]
    catalogues = (Catalogue.read(path) for path in candidates if path.exists())
    return next((catalogue for catalogue in catalogues if catalogue.litgpt == litgpt), None)


def query_catalogue(interpreter: Interpreter, litgpt: str, path: Path) -> None:
    """Ask an installed LitGPT for its catalogue, and write that to `path`."""
    write_text(path, ask_worker(interpreter, "catalogue"))


def cache_path(litgpt: str) -> Path:
    """Return where the cache keeps the catalogue of a LitGPT release."""
    return used(cache_part("catalogues") / f"litgpt-{litgpt}.json")
