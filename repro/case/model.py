"""A variant's model, checked against LitGPT's catalogue and sized for a scale."""

from dataclasses import dataclass
from typing import Any

from repro.case.config import ConfigError, check_overrides, with_derived_sizes
from repro.case.load import LoadedCase, Variant
from repro.case.shrink import shrink
from repro.stack.catalogue import Catalogue


@dataclass(frozen=True)
class SizedModel:
    name: str
    overrides: dict[str, Any]
    """What the worker lays over the named config."""
    full: dict[str, Any]
    """The whole config as the case means it."""
    sized: dict[str, Any]
    """The whole config as it will run."""


def size_model(loaded: LoadedCase, variant: Variant, catalogue: Catalogue, shrunk: bool) -> SizedModel:
    try:
        name = catalogue.find(variant.model)
    except ValueError as error:
        raise loaded.error(variant, str(error), ("model",), ("flags", "model_name")) from None
    named, overrides = catalogue.config(name), variant.config
    section = "config"
    try:
        check_overrides(overrides, catalogue.defaults)
        full = with_derived_sizes(named | overrides)
        section = "cpu_config"
        check_overrides(variant.cpu_config, catalogue.defaults)
        if shrunk:
            overrides = overrides | _shrunk(full, variant.cpu_config, _divisors(loaded))
        return SizedModel(name, overrides, full, with_derived_sizes(named | overrides))
    except ConfigError as error:
        raise loaded.error(variant, str(error), *((section, key) for key in error.keys)) from None


def _divisors(loaded: LoadedCase) -> set[int]:
    """Of all variants, so that one model shrinks alike in each."""
    return {size for each in loaded.variants for size in (each.meaning.ranks, each.meaning.sharding.group_size)}


def _shrunk(full: dict[str, Any], stated: dict[str, Any], divisors: set[int]) -> dict[str, Any]:
    """The rule's sizes, then the case's; what depends on a size that the case states follows it."""
    small = shrink(full, divisors)
    if stated.keys() & {"n_embd", "n_head"} and full["n_embd"] == full["n_head"] * full["head_size"]:
        small["head_size"] = None
    if "n_head" in stated and full["n_query_groups"] == full["n_head"]:
        small["n_query_groups"] = None
    layers = stated.get("n_layer", small["n_layer"])
    patterns = {key: (value * layers)[:layers] for key, value in small.items() if isinstance(value, list)}
    return small | patterns | stated
