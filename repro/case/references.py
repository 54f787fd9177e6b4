"""Checks the places where one part of a case names another."""

from collections.abc import Collection

from repro.base.document import Document, Location
from repro.base.text import suggest
from repro.case.schema import Case

MAX_VARIANTS = 256


def check_references(case: Case, document: Document) -> None:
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


def _check_invariants(case: Case, document: Document) -> None:
    if (index := _first_repeat([each.check for each in case.invariants])) is not None:
        raise document.error(("invariants", index), f"the check {case.invariants[index].check} is repeated")
    for place, invariant in enumerate(case.invariants):
        if invariant.compares and all(len(names) < 2 for names in case.cells().values()):
            message = f"{invariant.check} compares a variant with the first one, but the case has only one"
            raise document.error(("invariants", place), message)


def _check_claims(case: Case, document: Document) -> None:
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


def _check_reported(case: Case, document: Document) -> None:
    for index, figure in enumerate(case.reported):
        if case.matrix and figure.cell is None:
            raise document.error(("reported", index), f"'cell' is required; choose from {', '.join(case.matrix)}")
        _cells_with(case, document, ("reported", index), figure.cell, figure.variant)
    if (repeat := _first_repeat([f"{each.cell}/{each.variant}" for each in case.reported])) is not None:
        raise document.error(("reported", repeat), "this variant already has a reported figure")


def _cells_with(
    case: Case, document: Document, here: Location, cell: str | None, variant: str | None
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


def _require(document: Document, here: Location, what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise document.error(here, f"unknown {what} '{name}'; {suggest(name, known)}")


def _first_repeat(names: list[str]) -> int | None:
    seen = set()
    for index, name in enumerate(names):
        if name in seen:
            return index
        seen.add(name)
    return None
