"""A variant's model, checked against LitGPT's catalogue, at full size or shrunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from repro.case.variant import Variant
from repro.models.litgpt.catalogue import Catalogue
from repro.models.litgpt.config import ConfigError, check_overrides, with_derived_sizes
from repro.models.litgpt.downscale import CPU, TargetSizes, downscale


@dataclass(frozen=True)
class SizedModel:
    name: str
    named: dict[str, Any]
    """LitGPT's config of that name."""
    overrides: dict[str, Any]
    """What the worker lays over it."""
    full: dict[str, Any]
    """The whole config as the case means it."""

    @property
    def sized(self) -> dict[str, Any]:
        """The whole config as it will run."""
        return with_derived_sizes(self.named | self.overrides)

    def lost_differences(self, other: "SizedModel") -> bool:
        """Whether the two differ at full size in a way that they no longer do."""
        ours, theirs = self.sized, other.sized
        return any(self.full[key] != other.full[key] and ours[key] == theirs[key] for key in self.full.keys() & theirs)

    def changed(self, **overrides: Any) -> "SizedModel":
        return replace(self, overrides=self.overrides | overrides)


def full_model(variant: Variant, catalogue: Catalogue) -> SizedModel:
    try:
        name = catalogue.find(variant.model)
    except ValueError as error:
        raise variant.layers.error(str(error), ("model",), ("flags", "model_name")) from None
    with _blaming(variant, "cpu_config"):
        check_overrides(variant.cpu_config, catalogue.defaults)
    with _blaming(variant, "config"):
        check_overrides(variant.config, catalogue.defaults)
        named = catalogue.config(name)
        if "vocab_size" in variant.config and (named | variant.config)["padded_vocab_size"] is not None:
            raise ConfigError(f"vocab_size has no effect in {name}; did you mean 'padded_vocab_size'?", "vocab_size")
        return SizedModel(name, named, variant.config, with_derived_sizes(named | variant.config))


def shrunk_model(model: SizedModel, variant: Variant, divisors: set[int], target: TargetSizes) -> SizedModel:
    """The rule's sizes, then on the CPU the case's; what depends on a size that the case states follows it."""
    full, stated = model.full, variant.cpu_config if target == CPU else {}
    small = downscale(full, divisors, target)
    if stated.keys() & {"n_embd", "n_head"} and full["n_embd"] == full["n_head"] * full["head_size"]:
        small["head_size"] = None
    if "n_head" in stated and full["n_query_groups"] == full["n_head"]:
        small["n_query_groups"] = None
    layers = stated.get("n_layer", small["n_layer"])
    patterns = {key: (value * layers)[:layers] for key, value in small.items() if isinstance(value, list)}
    shrunk = model.changed(**small | patterns | stated)
    with _blaming(variant, "cpu_config"):
        with_derived_sizes(shrunk.named | shrunk.overrides)
    return shrunk


@contextmanager
def _blaming(variant: Variant, section: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise variant.layers.error(str(error), *((section, key) for key in error.keys)) from None
