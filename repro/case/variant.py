"""Resolves one variant: merges its own settings with those that it inherits from its cell and its case."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from repro.case.flags import Flags
from repro.case.resolve_flags import FlagError, ResolvedFlags, resolve_flags
from repro.case.schema import Case
from repro.case.source import ModelSource, Sections, model_source
from repro.protocol.job import Dtype, OptimizerConfig
from repro.registry.models import ModelFamily
from repro.stack.spec import Stack, StackSpec, override, package_name, shipped_stack
from repro.utils.errors import BadInput
from repro.utils.text import label
from repro.utils.yaml_file import Location, YamlFile, canonical

TIE_EMBEDDINGS = "tie_embeddings"
"""A key of `config` that is ours. All its other keys are fields of the model's own config."""

_CONFIG_KEY_OF_FLAG = {"n_layers": "n_layer", "block_size": "block_size"}


@dataclass(frozen=True)
class Variant:
    """One variant in one cell, with every setting resolved."""

    cell: str | None
    name: str
    overrides: "OverrideChain"
    """The sections of the case file that it was resolved from, so that a later error can point at a line."""
    stack: Stack
    pins: list[str]
    own_pins: list[str]
    """The pins that its cell or the variant itself states, and which so set it apart from other variants."""
    nodes: int
    gpus_per_node: int
    source: ModelSource
    config: dict[str, Any]
    cpu_config: dict[str, Any]
    tie_embeddings: bool
    dtype: Dtype | None
    """None leaves a workload or a script in its own dtype."""
    optimizer: OptimizerConfig
    depths: list[int] | None
    env: dict[str, str]
    resolved_flags: ResolvedFlags
    resumed_flags: ResolvedFlags
    """The flags for the ranks that go on from a checkpoint, which may be more or fewer."""

    @property
    def family(self) -> ModelFamily:
        """The family of the model that it trains."""
        return self.source.family

    @property
    def ranks(self) -> int:
        """The world size that it trains with."""
        return self.resolved_flags.ranks

    @property
    def label(self) -> str:
        """Its name in reports and in the run folder: `variant`, or `cell/variant` if the case has a matrix."""
        return label(self.cell, self.name)


@dataclass(frozen=True)
class OverrideChain:
    """The case, a cell and a variant, in that order. A setting in a later section overrides an earlier one."""

    document: YamlFile
    sections: Sections

    @classmethod
    def of(cls, document: YamlFile, case: Case, cell: str | None, variant: str) -> "OverrideChain":
        """Return the chain of the named variant in the named cell."""
        cell_section: Sections = [(("matrix", cell), case.matrix[cell])] if cell else []
        return cls(document, [((), case), *cell_section, (("variants", variant), case.variants[variant])])

    def error(self, message: str, *keys: Location) -> BadInput:
        """Return an error about this variant, at the line of the first of `keys` that any section states."""
        places = [(*place, *key) for key in keys for place, _ in reversed(self.sections)]
        name = "/".join(str(place[1]) for place, _ in self.sections[1:])
        location = next(filter(self.document.has, places), self.sections[-1][0])
        return self.document.error(location, f"variant '{name}': {message}")

    def last(self, key: str) -> Any:
        """Return the value of `key` in the last section that states it, or None."""
        values = (getattr(section, key) for _, section in reversed(self.sections))
        return next((value for value in values if value is not None), None)

    def stack(self, needed: Iterable[str] = ()) -> Stack:
        """Return the stack of the last section that names one, with any `needed` packages that the case leaves out.

        An inline stack has its lock beside the case. A shipped one becomes inline if it gains a package.
        """
        place, choice = [(place, section.stack) for place, section in self.sections if section.stack is not None][-1]
        path = self.document.path
        lock_path = path.with_name(".".join(map(str, [path.stem, *place[1:], "lock.txt"])))
        try:
            stack = Stack("inline", choice, lock_path) if isinstance(choice, StackSpec) else shipped_stack(choice)
        except ValueError as error:
            raise self.document.error((*place, "stack"), str(error)) from None
        named = [*stack.spec.packages, *(pin for _, section in self.sections for pin in section.pins)]
        if missing := [name for name in needed if name not in map(package_name, named)]:
            return Stack("inline", stack.spec.model_copy(update={"packages": stack.spec.packages + missing}), lock_path)
        return stack

    def flags(self) -> Flags:
        """Return the flags of all sections, merged."""
        return Flags().model_copy(update=_merged(section.flags.stated() for _, section in self.sections))

    def resolve(self, cell: str | None, name: str, day: date, case: Case) -> Variant:
        """Return the variant, with its flags given the meaning that they had on `day`."""
        sections = [section for _, section in self.sections]
        source = model_source(self.document, self.sections)
        if source is None:
            raise self.error(
                "'model' is required, here or in the case; or an 'hf_model', a 'workload' or a 'script' in its place"
            )
        config = self._config()
        tied = config.pop(TIE_EMBEDDINGS, False)
        if not isinstance(tied, bool):
            raise self.error(f"{TIE_EMBEDDINGS} must be true or false (found {tied!r})", ("config", TIE_EMBEDDINGS))
        nodes, gpus_per_node = self.last("nodes"), self.last("gpus_per_node")
        flags, resumed_flags = self._resolved_flags(day, case, tied)
        if source.family.trains_itself:  # It has no flags, and runs on every rank.
            flags = replace(flags, ranks=nodes * gpus_per_node, notes=[])
        if self.flags().use_hf:
            flags.notes.append("with use_hf the model has its head here; the benchmark trains it without one")
        own_pins = override([], [pin for section in sections[1:] for pin in section.pins])
        return Variant(
            cell=cell,
            name=name,
            overrides=self,
            stack=self.stack(source.family.packages if source.family.adds_packages else ()),
            pins=override(sections[0].pins, own_pins),
            own_pins=own_pins,
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            source=source,
            config=config,
            cpu_config=_merged(_typed_config(section.cpu_config) for section in sections),
            tie_embeddings=tied,
            dtype=self.last("dtype") or self.default_dtype(source.family),
            optimizer=OptimizerConfig(**dict(self.last("optimizer") or {})),
            depths=self.last("depths"),
            env=_merged(section.env for section in sections),
            resolved_flags=self._with_executors(flags),
            resumed_flags=resumed_flags,
        )

    def _resolved_flags(self, day: date, case: Case, tied: bool) -> tuple[ResolvedFlags, ResolvedFlags]:
        """Return the resolved flags, and those for the ranks that load a checkpoint. Both have one global batch."""
        flags, nodes, gpus_per_node = self.flags(), self.last("nodes"), self.last("gpus_per_node")
        other_ranks, same_batches, when = case.resumption and case.resumption.ranks, case.batches == "same", ""
        if other_ranks and not flags.global_batch_size:
            global_batch = flags.micro_batch_size * math.lcm(nodes * gpus_per_node, other_ranks)
            flags = flags.model_copy(update={"global_batch_size": global_batch})
        try:
            resolved = resolve_flags(flags, day, nodes, gpus_per_node, same_batches, tied)
            if not other_ranks or flags.distributed_mode == "none":
                return resolved, resolved
            when = "on the ranks that resume, "
            return resolved, resolve_flags(flags, day, 1, other_ranks, same_batches, tied)
        except FlagError as error:
            raise self.error(f"{when}{error}", *(("flags", flag) for flag in error.flags)) from None

    def default_dtype(self, family: ModelFamily) -> Dtype | None:
        """Return the dtype of the weights if no section states one. Mixed precision keeps them in float32."""
        is_mixed = self.flags().changed("param_dtype", "autocast")
        return "float32" if is_mixed and family.default_dtype else family.default_dtype

    def _config(self) -> dict[str, Any]:
        """Return the merged overrides of the model's config, including those that are given as flags."""
        config: dict[str, Any] = {}
        for place, section in self.sections:
            stated_config, stated_flags = _typed_config(section.config), section.flags.stated()
            config |= stated_config
            for flag in stated_flags.keys() & _CONFIG_KEY_OF_FLAG:
                key, value = _CONFIG_KEY_OF_FLAG[flag], stated_flags[flag]
                if value is not None and stated_config.get(key, value) != value:
                    raise self.document.error((*place, "config", key), f"{key} contradicts the flag {flag}")
                if value is not None:
                    config[key] = value
                elif key not in stated_config:  # A null flag takes back what an earlier section set.
                    config.pop(key, None)
        return config

    def _with_executors(self, flags: ResolvedFlags) -> ResolvedFlags:
        """Return the flags with the case's `executors` in place of those that `compile` chose."""
        executors = self.last("executors")
        if executors is None:
            return flags
        if not flags.compiler.executors:
            return replace(flags, notes=[*flags.notes, "executors has no effect without Thunder"])
        return replace(flags, compiler=replace(flags.compiler, executors=executors))


def _merged(mappings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def _typed_config(config: dict[str, Any]) -> dict[str, Any]:
    return {canonical(key): _typed(value) for key, value in config.items()}


def _typed(value: Any) -> Any:
    """Convert text to a number or a boolean where it spells one. No schema knows the types of a config's keys."""
    if isinstance(value, dict):
        return {key: _typed(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_typed(member) for member in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        for number_type in (int, float):
            with suppress(ValueError, OverflowError):
                if math.isfinite(number_type(value)):
                    return number_type(value)
    return value
