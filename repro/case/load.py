"""Reads a case, and resolves each variant of each of its cells.

Checks the places where one part of a case names another.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from repro.case.schema import Case
from repro.case.variant import OverrideChain, Variant
from repro.utils import paths
from repro.utils.errors import BadInput
from repro.utils.schema import parse
from repro.utils.text import suggest
from repro.utils.yaml_file import Location, YamlFile, read_yaml_file

_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class LoadedCase:
    name: str
    document: YamlFile
    case: Case
    day: date
    variants: list[Variant]
    """Cell by cell, each with its reference first."""
    ranks: int
    stated_ranks: int
    """The case's own rank count, before the command line had its say."""
    files: dict[str, str]
    """The text of each file that it names."""

    @property
    def divisors(self) -> set[int]:
        """The counts that ranks split by, of all variants: so that one model shrinks alike in each."""
        return {
            size
            for each in self.variants
            for size in (each.resolved_flags.ranks, each.resolved_flags.sharding.group_size)
        }


def find_case(name: str) -> Path:
    """A shipped name, or a path."""
    names = paths.shipped(paths.CASES)
    if name in names:
        return paths.CASES / f"{name}.yaml"
    if "/" in name or name.endswith((".yaml", ".yml")) or Path(name[:255]).exists():
        return Path(name)
    raise BadInput(f"no case and no file is named '{name}'; {suggest(name, names)}")


def load_case(path: Path, nodes: int | None = None, gpus_per_node: int | None = None) -> LoadedCase:
    """`nodes` and `gpus_per_node` replace the case's, though not those that a cell or a variant states."""
    document = read_yaml_file(path)
    case = parse(Case, document)
    check_references(case, document)
    day = case.date or OverrideChain(document, [((), case)]).stack().spec.as_of
    units = [(cell, name) for cell, names in case.cells().items() for name in names]
    distributed = any(OverrideChain.of(document, case, *unit).flags().distributed_mode != "none" for unit in units)
    stated_nodes, stated_gpus = case.nodes or 1, case.gpus_per_node or (_GPUS_PER_NODE if distributed else 1)
    nodes, gpus_per_node = nodes or stated_nodes, gpus_per_node or stated_gpus
    case = case.model_copy(update={"nodes": nodes, "gpus_per_node": gpus_per_node})
    variants = [OverrideChain.of(document, case, *unit).resolve(*unit, day, case.batches == "same") for unit in units]
    files = {name: text for each in variants for name, text in each.source.files.items()}
    ranks = (nodes * gpus_per_node, stated_nodes * stated_gpus)
    loaded = LoadedCase(path.stem, document, case, day, variants, *ranks, files)
    _check_sources(loaded)
    return loaded


def _check_sources(loaded: LoadedCase) -> None:
    case, files = loaded.case, loaded.files
    for variant in loaded.variants:
        for name in (name for name, text in variant.source.files.items() if files[name] != text):
            raise variant.layers.error(f"two files are named {name}; rename one", ("workload",), ("script",))
    if any(each.source.kind == "script" for each in loaded.variants):
        for index in (index for index, each in enumerate(case.invariants) if each.check != "completes"):
            message = f"a script is judged by `completes` alone; for {case.invariants[index].check}, write a workload"
            raise loaded.document.error(("invariants", index), message)


MAX_VARIANTS = 256


def check_references(case: Case, document: YamlFile) -> None:
    if sum(map(len, case.cells().values())) > MAX_VARIANTS:
        where = ("matrix",) if case.matrix else ("variants",)
        raise document.error(where, f"more than the limit of {MAX_VARIANTS} variants, counted over all cells")
    for key, names in (("variants", list(case.variants)), ("matrix", list(case.matrix))):
        if (index := _first_repeat([name.casefold() for name in names])) is not None:
            raise document.error((key, names[index]), f"'{names[index]}' repeats a name in another letter case")
    for name, cell in case.matrix.items():
        for place, variant in enumerate(cell.variants or []):
            _require(document, ("matrix", name, "variants", place), "variant", variant, case.variants)
        if (repeat := _first_repeat(cell.variants or [])) is not None:
            raise document.error(("matrix", name, "variants", repeat), "a variant is repeated")
    _check_invariants(case, document)
    _check_claims(case, document)
    _check_reported(case, document)


def _check_invariants(case: Case, document: YamlFile) -> None:
    if (index := _first_repeat([each.check for each in case.invariants])) is not None:
        raise document.error(("invariants", index), f"the check {case.invariants[index].check} is repeated")
    for place, invariant in enumerate(case.invariants):
        if invariant.compares and all(len(names) < 2 for names in case.cells().values()):
            message = f"{invariant.check} compares a variant with the first one, but the case has only one"
            raise document.error(("invariants", place), message)


def _check_claims(case: Case, document: YamlFile) -> None:
    needs_reference = {each.check: each.compares and each.max is None for each in case.invariants}
    for index, claim in enumerate(case.bug.violates if case.bug else []):
        here = ("bug", "violates", index)
        if claim.check not in ("completes", *needs_reference):
            raise document.error(here, f"the bug violates {claim.check}, which is not among the invariants")
        cells = _cells_with(case, document, here, claim.cell, claim.variant)
        if needs_reference.get(claim.check) and all(names[0] == claim.variant or not names[1:] for names in cells):
            raise document.error(
                here, f"'{claim.variant or cells[0][0]}' is the reference, so it cannot violate {claim.check}"
            )


def _check_reported(case: Case, document: YamlFile) -> None:
    for index, figure in enumerate(case.reported):
        if case.matrix and figure.cell is None:
            raise document.error(("reported", index), f"'cell' is required; choose from {', '.join(case.matrix)}")
        _cells_with(case, document, ("reported", index), figure.cell, figure.variant)
    if (repeat := _first_repeat([f"{each.cell}/{each.variant}" for each in case.reported])) is not None:
        raise document.error(("reported", repeat), "this variant already has a reported figure")


def _cells_with(
    case: Case, document: YamlFile, here: Location, cell: str | None, variant: str | None
) -> list[list[str]]:
    """The variants of each cell that a claim or a figure is about."""
    if cell is not None:
        if not case.matrix:
            raise document.error(here, f"unknown cell '{cell}'; the case has no matrix")
        _require(document, here, "cell", cell, case.matrix)
    cells = [names for name, names in case.cells().items() if cell in (None, name)]
    if variant is not None:
        _require(document, here, "variant", variant, [name for names in cells for name in names])
    return [names for names in cells if variant in (None, *names)]


def _require(document: YamlFile, here: Location, what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise document.error(here, f"unknown {what} '{name}'; {suggest(name, known)}")


def _first_repeat(names: list[str]) -> int | None:
    seen = set()
    for index, name in enumerate(names):
        if name in seen:
            return index
        seen.add(name)
    return None
