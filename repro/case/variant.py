"""A variant with all that it takes from its cell and its case."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from repro.case.flags import Flags
from repro.case.resolve_flags import FlagError, ResolvedFlags, resolve_flags
from repro.case.schema import Case, Overrides
from repro.case.source import ModelSource, source_of
from repro.models.litgpt.config import TIE, typed
from repro.protocol.job import Dtype, OptimizerConfig
from repro.stack.spec import Stack, StackSpec, override, shipped_stack
from repro.utils.errors import BadInput
from repro.utils.text import label
from repro.utils.yaml_file import Location, YamlFile, canonical

_CONFIG_FLAGS = {"n_layers": "n_layer", "block_size": "block_size"}


@dataclass(frozen=True)
class Variant:
    cell: str | None
    name: str
    layers: "OverrideChain"
    stack: Stack
    pins: list[str]
    own_pins: list[str]
    """Those of `pins` that set it apart from other variants or cells."""
    nodes: int
    gpus_per_node: int
    source: ModelSource
    config: dict[str, Any]
    cpu_config: dict[str, Any]
    tie_embeddings: bool
    dtype: Dtype | None
    """None for a workload's or a script's own."""
    optimizer: OptimizerConfig
    depths: list[int] | None
    env: dict[str, str]
    resolved_flags: ResolvedFlags

    @property
    def model(self) -> str:
        return self.source.name

    @property
    def label(self) -> str:
        return label(self.cell, self.name)


@dataclass(frozen=True)
class OverrideChain:
    """The case, a cell and a variant, each with its place in the file. A later one overrides an earlier one."""

    document: YamlFile
    setups: list[tuple[Location, Overrides]]

    @classmethod
    def of(cls, document: YamlFile, case: Case, cell: str | None, variant: str) -> "OverrideChain":
        between: list[tuple[Location, Overrides]] = [(("matrix", cell), case.matrix[cell])] if cell else []
        return cls(document, [((), case), *between, (("variants", variant), case.variants[variant])])

    def error(self, message: str, *keys: Location) -> BadInput:
        """An error at the first of `keys` that any layer states."""
        places = [(*place, *key) for key in keys for place, _ in reversed(self.setups)]
        name = "/".join(str(place[1]) for place, _ in self.setups[1:])
        return self.document.error(
            next(filter(self.document.has, places), self.setups[-1][0]), f"variant '{name}': {message}"
        )

    def stack(self) -> Stack:
        place, choice = next((place, each.stack) for place, each in reversed(self.setups) if each.stack is not None)
        if isinstance(choice, StackSpec):
            path = self.document.path
            return Stack("inline", choice, path.with_name(".".join(map(str, [path.stem, *place[1:], "lock.txt"]))))
        try:
            return shipped_stack(choice)
        except ValueError as error:
            raise self.document.error((*place, "stack"), str(error)) from None

    def flags(self) -> Flags:
        return Flags().model_copy(update=self._merged([each.flags.stated() for _, each in self.setups]))

    def resolve(self, cell: str | None, name: str, day: date, same_batches: bool) -> Variant:
        setups = [each for _, each in self.setups]
        source = source_of(self.document, self.setups)
        if source is None:
            raise self.error("'model' is required, here or in the case; or a 'workload' or a 'script' in its place")
        config, optimizer = self._config(), self._last("optimizer")
        tied = config.pop(TIE, False)
        if not isinstance(tied, bool):
            raise self.error(f"{TIE} must be true or false (found {tied!r})", ("config", TIE))
        nodes, gpus_per_node = self._last("nodes"), self._last("gpus_per_node")
        try:
            meaning = resolve_flags(self.flags(), day, nodes, gpus_per_node, same_batches, tied)
        except FlagError as error:
            raise self.error(str(error), *(("flags", flag) for flag in error.flags)) from None
        if source.kind == "script":
            meaning = replace(meaning, ranks=nodes * gpus_per_node, notes=[])
        own_pins = override([], [pin for each in setups[1:] for pin in each.pins])
        return Variant(
            cell=cell,
            name=name,
            layers=self,
            stack=self.stack(),
            pins=override(setups[0].pins, own_pins),
            own_pins=own_pins,
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            source=source,
            config=config,
            cpu_config=self._merged([_overrides(each.cpu_config) for each in setups]),
            tie_embeddings=tied,
            dtype=self._last("dtype") or ("bfloat16" if source.kind == "litgpt" else None),
            optimizer=OptimizerConfig(**dict(optimizer or {})),
            depths=self._last("depths"),
            env=self._merged([each.env for each in setups]),
            resolved_flags=self._with_executors(meaning),
        )

    def _last(self, key: str) -> Any:
        values = (getattr(each, key) for _, each in reversed(self.setups))
        return next((value for value in values if value is not None), None)

    @staticmethod
    def _merged(mappings: list[dict[str, Any]]) -> dict[str, Any]:
        return {key: value for mapping in mappings for key, value in mapping.items()}

    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for place, setup in self.setups:
            own, flags = _overrides(setup.config), setup.flags.stated()
            config |= own
            for flag in flags.keys() & _CONFIG_FLAGS:
                key, value = _CONFIG_FLAGS[flag], flags[flag]
                if value is not None and own.get(key, value) != value:
                    raise self.document.error((*place, "config", key), f"{key} contradicts the flag {flag}")
                if value is not None:
                    config[key] = value
                elif key not in own:
                    config.pop(key, None)
        return config

    def _with_executors(self, meaning: ResolvedFlags) -> ResolvedFlags:
        executors = self._last("executors")
        if executors is None:
            return meaning
        if not meaning.compiler.executors:
            return replace(meaning, notes=[*meaning.notes, "executors has no effect without Thunder"])
        return replace(meaning, compiler=replace(meaning.compiler, executors=executors))


def _overrides(config: dict[str, Any]) -> dict[str, Any]:
    return {canonical(key): typed(value) for key, value in config.items()}
