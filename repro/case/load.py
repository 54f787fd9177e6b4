"""Reads a case, and resolves each variant of each of its cells."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from repro.base import paths
from repro.base.document import Document, read_document
from repro.base.errors import BadInput
from repro.base.schema import parse
from repro.base.text import suggest
from repro.case.references import check_references
from repro.case.schema import Case
from repro.case.variant import Layers, Variant

_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class LoadedCase:
    name: str
    document: Document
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
        return {size for each in self.variants for size in (each.meaning.ranks, each.meaning.sharding.group_size)}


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
    document = read_document(path)
    case = parse(Case, document)
    check_references(case, document)
    day = case.date or Layers(document, [((), case)]).stack().spec.as_of
    units = [(cell, name) for cell, names in case.cells().items() for name in names]
    distributed = any(Layers.of(document, case, *unit).flags().distributed_mode != "none" for unit in units)
    stated_nodes, stated_gpus = case.nodes or 1, case.gpus_per_node or (_GPUS_PER_NODE if distributed else 1)
    nodes, gpus_per_node = nodes or stated_nodes, gpus_per_node or stated_gpus
    case = case.model_copy(update={"nodes": nodes, "gpus_per_node": gpus_per_node})
    variants = [Layers.of(document, case, *unit).resolve(*unit, day, case.batches == "same") for unit in units]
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
