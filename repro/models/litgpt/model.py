"""A LitGPT model on the host: its config is checked against LitGPT's catalogue, downscaled and estimated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from repro.case.variant import Variant
from repro.models.base import SizedModel
from repro.models.downscale import (
    CPU_SIZES,
    GPU_FACTORS,
    TargetSizes,
    describe_changes,
    downscale,
    estimate_size,
    first_layers,
    reduced_sizes,
)
from repro.models.litgpt.catalogue import ConfigError, cache_path, known_catalogue, with_derived_sizes
from repro.protocol.io import write_text
from repro.utils.errors import CannotRun


@dataclass(frozen=True)
class LitGptModel(SizedModel):
    """One of LitGPT's named configs with overrides. `SizedModel` documents the methods."""

    named_config: dict[str, Any]

    @classmethod
    def load(cls, variant: Variant, versions: dict[str, str]) -> "LitGptModel | None":
        catalogue = known_catalogue(variant.stack, versions.get("litgpt"))
        if catalogue is None:
            return None
        try:
            name = catalogue.find(variant.source.name)
        except ValueError as error:
            raise variant.overrides.error(str(error), ("model",), ("flags", "model_name")) from None
        with _as_error_in(variant, "cpu_config"):
            catalogue.check_overrides(variant.cpu_config)
        with _as_error_in(variant, "config"):
            catalogue.check_overrides(variant.config)
            named_config = catalogue.config(name)
            config = named_config | variant.config
            if "vocab_size" in variant.config and config["padded_vocab_size"] is not None:
                message = f"vocab_size has no effect in {name}; did you mean 'padded_vocab_size'?"
                raise ConfigError(message, "vocab_size")
            return cls(name, variant.config, with_derived_sizes(config), named_config)

    @classmethod
    def learn_sizes(cls, versions: dict[str, str], ask_worker: Callable[[str], str]) -> None:
        try:
            write_text(cache_path(versions["litgpt"]), ask_worker("catalogue"))
        except CannotRun as error:
            raise CannotRun(f"LitGPT {versions['litgpt']} cannot be imported in this stack: {error}") from None

    @property
    def sized(self) -> dict[str, Any]:
        return with_derived_sizes(self.named_config | self.overrides)

    @property
    def depth(self) -> int:
        return int(self.full["n_layer"])

    @property
    def has_experts(self) -> bool:
        return bool(self.full.get("n_expert"))

    def with_depth(self, layers: int) -> "LitGptModel":
        return replace(self, overrides=self.overrides | first_layers(self.full, layers))

    def for_cpu(self, variant: Variant, divisors: set[int]) -> "LitGptModel":
        return self._downscaled(variant, divisors, CPU_SIZES, variant.cpu_config)

    def gpu_sizes(self, variant: Variant, divisors: set[int]) -> Iterator["LitGptModel"]:
        for factor in GPU_FACTORS:
            yield self._downscaled(variant, divisors, reduced_sizes(self.full, factor), {})

    def estimate(self, variant: Variant) -> tuple[int, int]:
        return estimate_size(self.sized, variant)

    def size_changes(self) -> list[str]:
        return describe_changes(self.full, self.sized)

    def _downscaled(
        self, variant: Variant, divisors: set[int], target: TargetSizes, stated: dict[str, Any]
    ) -> "LitGptModel":
        """Apply the downscaling rule, and then the sizes that the case states. Sizes derived from those follow them."""
        full, small = self.full, downscale(self.full, divisors, target)
        if stated.keys() & {"n_embd", "n_head"} and full["n_embd"] == full["n_head"] * full["head_size"]:
            small["head_size"] = None
        if "n_head" in stated and full["n_query_groups"] == full["n_head"]:
            small["n_query_groups"] = None
        layers = stated.get("n_layer", small["n_layer"])
        patterns = {key: (value * layers)[:layers] for key, value in small.items() if isinstance(value, list)}
        overrides = self.overrides | small | patterns | stated
        with _as_error_in(variant, "cpu_config"):
            with_derived_sizes(self.named_config | overrides)
        return replace(self, overrides=overrides)


@contextmanager
def _as_error_in(variant: Variant, section: str) -> Iterator[None]:
    """Turn a ConfigError into an error at the line where the variant's `config` or `cpu_config` has that key."""
    try:
        yield
    except ConfigError as error:
        raise variant.overrides.error(str(error), *((section, key) for key in error.keys)) from None
