"""Reads a case and resolves each of its variants, with every error pointing at its line."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from repro.base import paths
from repro.base.document import Document, Location, canonical, read_document
from repro.base.errors import BadInput
from repro.base.schema import parse
from repro.base.text import suggest
from repro.case.config import TIE, typed
from repro.case.meaning import FlagError, Meaning, resolve_flags
from repro.case.schema import Case, Setup
from repro.contract.job import Dtype
from repro.stack.spec import Stack, StackSpec, override, shipped_stack

_GPUS_PER_NODE = 8
_CONFIG_FLAGS = {"n_layers": "n_layer", "block_size": "block_size"}


@dataclass(frozen=True)
class Variant:
    """A variant with all that it takes from its case, and its flags resolved."""

    name: str
    stack: Stack
    pins: list[str]
    own_pins: list[str]
    """Those of `pins` that set it apart from the other variants."""
    nodes: int
    gpus_per_node: int
    model: str
    config: dict[str, Any]
    cpu_config: dict[str, Any]
    tie_embeddings: bool
    dtype: Dtype
    env: dict[str, str]
    meaning: Meaning


@dataclass(frozen=True)
class LoadedCase:
    name: str
    document: Document
    case: Case
    day: date
    variants: list[Variant]
    ranks: int
    stated_ranks: int
    """The case's own rank count, before the command line had its say."""

    def error(self, variant: Variant, message: str, *locations: Location) -> BadInput:
        return _blame(self.document, variant.name, message, list(locations))


def find_case(name: str) -> Path:
    """A shipped name, or a path."""
    names = paths.shipped(paths.CASES)
    if name in names:
        return paths.CASES / f"{name}.yaml"
    if "/" in name or name.endswith((".yaml", ".yml")) or Path(name[:255]).exists():
        return Path(name)
    raise BadInput(f"no case and no file is named '{name}'; {suggest(name, names)}")


def load_case(path: Path, nodes: int | None = None, gpus_per_node: int | None = None) -> LoadedCase:
    """`nodes` and `gpus_per_node` replace the case's, though not a variant's own."""
    document = read_document(path)
    case = parse(Case, document)
    _check_claims(case, document)
    stack = _stack(case.stack, document, ("stack",), path.stem)
    day = case.date or stack.spec.as_of
    modes = {
        (case.flags.stated() | each.flags.stated()).get("distributed_mode", "none") for each in case.variants.values()
    }
    stated_nodes, stated_gpus = case.nodes or 1, case.gpus_per_node or (1 if modes == {"none"} else _GPUS_PER_NODE)
    nodes, gpus_per_node = nodes or stated_nodes, gpus_per_node or stated_gpus
    case = case.model_copy(update={"nodes": nodes, "gpus_per_node": gpus_per_node})
    variants = [_variant(name, setup, case, stack, day, document) for name, setup in case.variants.items()]
    return LoadedCase(path.stem, document, case, day, variants, nodes * gpus_per_node, stated_nodes * stated_gpus)


def _stack(choice: str | StackSpec, document: Document, location: Location, stem: str) -> Stack:
    if isinstance(choice, StackSpec):
        return Stack("inline", choice, document.path.with_name(f"{stem}.lock.txt"))
    try:
        return shipped_stack(choice)
    except ValueError as error:
        raise document.error(location, str(error)) from None


def _variant(name: str, setup: Setup, case: Case, stack: Stack, day: date, document: Document) -> Variant:
    here = ("variants", name)
    if setup.stack is not None:
        stack = _stack(setup.stack, document, (*here, "stack"), f"{document.path.stem}.{name}")
    model = _model(setup, document, here) or _model(case, document, ())
    if model is None:
        raise document.error(here, f"'model' is required, in the case or in variant '{name}'")
    config = _config(case) | _config(setup)
    tied = config.pop(TIE, False)
    if not isinstance(tied, bool):
        raise _blame(document, name, f"{TIE} must be true or false (found {tied!r})", [("config", TIE)])
    nodes, gpus_per_node = setup.nodes or case.nodes or 1, setup.gpus_per_node or case.gpus_per_node or 1
    flags = case.flags.model_copy(update=setup.flags.stated())
    try:
        meaning = resolve_flags(flags, day, nodes, gpus_per_node, case.batches == "same", tied)
    except FlagError as error:
        raise _blame(document, name, str(error), [("flags", flag) for flag in error.flags]) from None
    return Variant(
        name=name,
        stack=stack,
        pins=override(case.pins, setup.pins),
        own_pins=setup.pins,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        model=model,
        config=config,
        cpu_config=_overrides(case.cpu_config) | _overrides(setup.cpu_config),
        tie_embeddings=tied,
        dtype=setup.dtype or case.dtype or "bfloat16",
        env=case.env | setup.env,
        meaning=meaning,
    )


def _model(setup: Setup, document: Document, here: Location) -> str | None:
    flag = setup.flags.model_name
    if setup.model and flag and setup.model.casefold() != flag.casefold():
        raise document.error((*here, "flags", "model_name"), f"model_name '{flag}' contradicts model '{setup.model}'")
    return setup.model or flag


def _overrides(config: dict[str, Any]) -> dict[str, Any]:
    return {canonical(key): typed(value) for key, value in config.items()}


def _config(setup: Setup) -> dict[str, Any]:
    stated = setup.flags.stated()
    return _overrides(setup.config) | {key: stated[flag] for flag, key in _CONFIG_FLAGS.items() if stated.get(flag)}


def _blame(document: Document, variant: str, message: str, locations: list[Location]) -> BadInput:
    """Point at the first of `locations` that the variant or the case states."""
    candidates = [place for each in locations for place in (("variants", variant, *each), each)]
    location = next((each for each in candidates if document.has(each)), ("variants", variant))
    return document.error(location, f"variant '{variant}': {message}")


def _check_claims(case: Case, document: Document) -> None:
    names = list(case.variants)
    for name in names:
        if sum(other.casefold() == name.casefold() for other in names) > 1:
            raise document.error(("variants", name), f"two variants differ only in the letter case of '{name}'")
    checks = {"completes": False}
    for index, invariant in enumerate(case.invariants):
        if any(other.check == invariant.check for other in case.invariants[:index]):
            raise document.error(("invariants", index), f"the check {invariant.check} is repeated")
        if invariant.compares and len(names) < 2:
            message = f"{invariant.check} compares a variant with the first one, but the case has only one"
            raise document.error(("invariants", index), message)
        checks[invariant.check] = invariant.compares
    for index, claim in enumerate(case.bug.violates if case.bug else []):
        here = ("bug", "violates", index)
        if claim.check not in checks:
            raise document.error(here, f"the bug violates {claim.check}, which is not among the invariants")
        if claim.variant is not None and claim.variant not in names:
            raise document.error(here, f"unknown variant '{claim.variant}'; {suggest(claim.variant, names)}")
        if claim.variant == names[0] and checks[claim.check]:
            raise document.error(here, f"'{claim.variant}' is the reference, so it cannot violate {claim.check}")
