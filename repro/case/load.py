"""Reads a case file, checks the places where one part of it names another, and resolves all its variants."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from repro.case.invariants import Invariant
from repro.case.schema import Case
from repro.case.variant import OverrideChain, Variant
from repro.registry.checks import COMPLETES, OUTPUT
from repro.utils import paths
from repro.utils.errors import BadInput
from repro.utils.schema import parse
from repro.utils.text import suggest
from repro.utils.yaml_file import Location, YamlFile, read_yaml_file

MAX_VARIANTS = 256
_DEFAULT_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class LoadedCase:
    """A valid case with its variants resolved."""

    name: str
    document: YamlFile
    case: Case
    day: date
    """The day whose meaning the flags have."""
    variants: list[Variant]
    """The variants of every cell, cell by cell. The first variant of a cell is its reference."""
    ranks: int
    stated_ranks: int
    """The case's own world size, before the command line replaced it."""
    files: dict[str, str]
    """The text of every file that the case names."""

    @property
    def divisors(self) -> set[int]:
        """The world sizes and shard group sizes of all variants. A model is downscaled alike for all of them."""
        all_flags = [flags for variant in self.variants for flags in (variant.resolved_flags, variant.resumed_flags)]
        return {
            size for flags in all_flags for size in (flags.ranks, flags.sharding.group_size, flags.sharding.tp_size)
        }

    @property
    def has_script(self) -> bool:
        """Whether any variant runs its own training loop, which the worker can only watch."""
        return any(variant.family.trains_itself for variant in self.variants)

    def cell_of(self, variant: Variant) -> list[Variant]:
        """Return the variants that share a cell with this one, the reference first."""
        return [peer for peer in self.variants if peer.cell == variant.cell]


def find_case(name: str) -> Path:
    """Return the file of a case that is given by its shipped name or by a path."""
    names = paths.shipped(paths.CASES)
    if name in names:
        return paths.CASES / f"{name}.yaml"
    if "/" in name or name.endswith((".yaml", ".yml")) or Path(name[:255]).exists():
        return Path(name)
    raise BadInput(f"no case and no file is named '{name}'; {suggest(name, names)}")


def load_case(path: Path, nodes: int | None = None, gpus_per_node: int | None = None) -> LoadedCase:
    """Read and validate a case. `nodes` and `gpus_per_node` replace the case's, but not a cell's or a variant's."""
    document = read_yaml_file(path)
    case = parse(Case, document)
    if case.bug and case.bug.prints and all(invariant.spec is not OUTPUT for invariant in case.invariants):
        case = case.model_copy(update={"invariants": [*case.invariants, Invariant(check=OUTPUT.name)]})
    for check in (_check_names, _check_invariants, _check_claims, _check_reported):
        check(case, document)
    day = case.date or OverrideChain(document, [((), case)]).stack().spec.as_of
    names = [(cell, variant) for cell, variants in case.cells().items() for variant in variants]
    all_flags = [OverrideChain.of(document, case, *name).flags() for name in names]
    by_variant = (flags.tp_size if flags.distributed_mode == "none" else _DEFAULT_GPUS_PER_NODE for flags in all_flags)
    stated_nodes, stated_gpus = case.nodes or 1, case.gpus_per_node or max(by_variant)
    nodes, gpus_per_node = nodes or stated_nodes, gpus_per_node or stated_gpus
    case = case.model_copy(update={"nodes": nodes, "gpus_per_node": gpus_per_node})
    variants = [OverrideChain.of(document, case, *name).resolve(*name, day, case) for name in names]
    files = {name: text for variant in variants for name, text in variant.source.files.items()}
    ranks, stated_ranks = nodes * gpus_per_node, stated_nodes * stated_gpus
    loaded = LoadedCase(path.stem, document, case, day, variants, ranks, stated_ranks, files)
    _check_sources(loaded)
    _check_resumption(loaded)
    return loaded


def _check_names(case: Case, document: YamlFile) -> None:
    """Check the number of variants, and the names of variants and cells, which become the names of folders."""
    if sum(map(len, case.cells().values())) > MAX_VARIANTS:
        location = ("matrix",) if case.matrix else ("variants",)
        raise document.error(location, f"more than the limit of {MAX_VARIANTS} variants, counted over all cells")
    for key, names in (("variants", list(case.variants)), ("matrix", list(case.matrix))):
        if (index := _first_repeat([name.casefold() for name in names])) is not None:
            raise document.error((key, names[index]), f"'{names[index]}' repeats a name in another letter case")
    for name, cell in case.matrix.items():
        for position, variant in enumerate(cell.variants or []):
            _require_known(document, ("matrix", name, "variants", position), "variant", variant, case.variants)
        if (index := _first_repeat(cell.variants or [])) is not None:
            raise document.error(("matrix", name, "variants", index), "a variant is repeated")


def _check_invariants(case: Case, document: YamlFile) -> None:
    """Check that no invariant is repeated, and that a comparison has two variants to compare."""
    if (index := _first_repeat([invariant.check for invariant in case.invariants])) is not None:
        raise document.error(("invariants", index), f"the check {case.invariants[index].check} is repeated")
    for index, invariant in enumerate(case.invariants):
        if invariant.compares and all(len(names) < 2 for names in case.cells().values()):
            message = f"{invariant.check} compares a variant with the first one, but the case has only one"
            raise document.error(("invariants", index), message)


def _check_claims(case: Case, document: YamlFile) -> None:
    """Check that every claim of the bug could be met by some finding."""
    needs_reference = {invariant.check: invariant.compares and invariant.max is None for invariant in case.invariants}
    for index, claim in enumerate(case.bug.violates if case.bug else []):
        location = ("bug", "violates", index)
        if claim.spec is not COMPLETES and claim.check not in needs_reference:
            raise document.error(location, f"the bug violates {claim.check}, which is not among the invariants")
        cells = _cells_named(case, document, location, claim.cell, claim.variant)
        if needs_reference.get(claim.check) and all(names[0] == claim.variant or not names[1:] for names in cells):
            message = f"'{claim.variant or cells[0][0]}' is the reference, so it cannot violate {claim.check}"
            raise document.error(location, message)


def _check_reported(case: Case, document: YamlFile) -> None:
    """Check that every reported figure belongs to exactly one variant of one cell."""
    for index, figure in enumerate(case.reported):
        if case.matrix and figure.cell is None:
            raise document.error(("reported", index), f"'cell' is required; choose from {', '.join(case.matrix)}")
        _cells_named(case, document, ("reported", index), figure.cell, figure.variant)
    if (repeat := _first_repeat([f"{figure.cell}/{figure.variant}" for figure in case.reported])) is not None:
        raise document.error(("reported", repeat), "this variant already has a reported figure")


def _check_sources(loaded: LoadedCase) -> None:
    """Check that the variants' files can share one folder, and that the checks apply to any script."""
    bug = loaded.case.bug
    for variant in loaded.variants:
        if clashing := [name for name, text in variant.source.files.items() if loaded.files[name] != text]:
            message = f"two files are named {clashing[0]}; rename one"
            raise variant.overrides.error(message, (variant.family.case_key,))
    for index, invariant in enumerate(loaded.case.invariants):
        if loaded.has_script and not invariant.spec.applies_to_scripts:
            message = f"{invariant.check} does not apply to a script, which has its own training loop; write a workload"
            raise loaded.document.error(("invariants", index), message)
        is_mixed = loaded.has_script and not all(variant.family.trains_itself for variant in loaded.variants)
        if is_mixed and "values" in invariant.spec.needs:
            message = f"for {invariant.check}, either all the variants are scripts or none is"
            raise loaded.document.error(("invariants", index), message)
        if invariant.spec is OUTPUT and not (bug and bug.prints):
            raise loaded.document.error(
                ("invariants", index), "output needs `prints` under `bug`, or it could never fail"
            )
    for key in ("prints", "mismatch", "mismatch_size"):
        if getattr(bug, key, None) and not all(variant.family.trains_itself for variant in loaded.variants):
            raise loaded.document.error(("bug", key), f"'{key}' applies only to a script")


def _check_resumption(loaded: LoadedCase) -> None:
    """Check that every variant has a step before the checkpoint, and one after it."""
    if resumption := loaded.case.resumption:
        steps = min(variant.resolved_flags.training.steps for variant in loaded.variants)
        if steps <= (step := resumption.at_step or 1):
            location = ("invariants", loaded.case.invariants.index(resumption))
            raise loaded.document.error(location, f"to resume after step {step}, max_iters must be above that")


def _cells_named(
    case: Case, document: YamlFile, location: Location, cell: str | None, variant: str | None
) -> list[list[str]]:
    """Return the variant names of each cell that a claim or a figure applies to. Raise BadInput for an unknown name."""
    if cell is not None:
        if not case.matrix:
            raise document.error(location, f"unknown cell '{cell}'; the case has no matrix")
        _require_known(document, location, "cell", cell, case.matrix)
    cells = [names for name, names in case.cells().items() if cell in (None, name)]
    if variant is not None:
        _require_known(document, location, "variant", variant, [name for names in cells for name in names])
    return [names for names in cells if variant in (None, *names)]


def _require_known(document: YamlFile, location: Location, noun: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise document.error(location, f"unknown {noun} '{name}'; {suggest(name, known)}")


def _first_repeat(names: list[str]) -> int | None:
    """Return the index of the first name that equals an earlier one, or None."""
    first_index: dict[str, int] = {}
    return next((index for index, name in enumerate(names) if first_index.setdefault(name, index) != index), None)
