"""Lays runs out as variants and cells, with what they share said once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from repro.importer.runs import Run

SIZES = ("model_name", "n_layers", "block_size")
"""Runs that differ in these cannot be compared."""
_NOT_FLAGS = {"nodes": "nodes", "gpus_per_node": "gpus_per_node", "model_name": "model"}
_ORDER = ("eager", "inductor", "thunder")


@dataclass(frozen=True)
class Arrangement:
    keys: dict[str, Any]
    """Of the case."""
    place: Callable[[Run], dict[str, str]]
    """The `cell` and the `variant` of a run."""


def cells_of(runs: list[Run], apart: bool) -> list[list[Run]]:
    """Each with its reference first. With `apart`, one for each size of model."""
    cells: dict[object, list[Run]] = {}
    for run in runs:
        cell = cells.setdefault(tuple(run.flags.get(each) for each in SIZES) if apart else None, [])
        cell += [run] * all(each.setup != run.setup for each in cell)
    return [sorted(cell, key=lambda each: _ORDER.index(each.family)) for cell in cells.values()]


def arrange(cells: list[list[Run]], commands: list[Run]) -> Arrangement:
    """What all `commands` share goes to the top of the case, except `compile`."""
    first = commands[0].setup
    always = ("model_name", "nodes", "gpus_per_node")
    shared = {
        key: value
        for key, value in first.items()
        if key in always or (key != "compile" and all(each.setup.get(key) == value for each in commands))
    }
    of_cells = SIZES if cells[1:] else ()

    def own(run: Run, in_cell: bool) -> dict[str, Any]:
        setup = dict.fromkeys(shared) | run.setup
        differing = {key: value for key, value in setup.items() if value != (shared | {"compile": "eager"}).get(key)}
        return {key: value for key, value in differing.items() if (key in of_cells) == in_cell}

    variants = _named([(each.family, own(each, False)) for cell in cells for each in cell])
    keys = _as_keys(shared) | {"variants": {name: _as_keys(each) for name, each in variants.items()}}
    names = _named([(cell[0].flags["model_name"].rpartition("/")[2], own(cell[0], True)) for cell in cells])

    def place(run: Run) -> dict[str, str]:
        variant = {"variant": next(name for name, each in variants.items() if each == own(run, False))}
        return (
            {"cell": next(name for name, each in names.items() if each == own(run, True))} | variant
            if of_cells
            else variant
        )

    if of_cells:
        members = ([place(run)["variant"] for run in cell] for cell in cells)
        keys["matrix"] = {name: _as_keys(each) | {"variants": next(members)} for name, each in names.items()}
    return Arrangement(keys, place)


def _named(setups: list[tuple[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Each distinct one by its base name, and by the values that tell it from others of that base."""
    named: dict[str, dict[str, Any]] = {}
    for base, setup in setups:
        if setup in named.values():
            continue
        kin = [each for other, each in setups if other == base]
        telling = {key: value for key, value in setup.items() if any(each.get(key) != value for each in kin)}
        words = [telling.pop("compile", base), *(_word(key, value) for key, value in telling.items())]
        name = re.sub(r"[^A-Za-z0-9_.+]+", "-", "-".join(words))[:56].strip("-_.+") or "run"
        taken = {each.casefold() for each in named}
        names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
        named[next(each for each in names if each.casefold() not in taken)] = setup
    return named


def _word(key: str, value: Any) -> str:
    if key.startswith("$") or value is None or isinstance(value, bool):
        return "no-" * (value in (None, False)) + key.lstrip("$").lower()
    return value if isinstance(value, str) else f"{key}-{value}"


def _as_keys(setup: dict[str, Any]) -> dict[str, Any]:
    flags = {key: value for key, value in setup.items() if not key.startswith("$")}
    keys = {name: flags.pop(key) for key, name in _NOT_FLAGS.items() if key in flags}
    env = {key[1:]: value for key, value in setup.items() if key.startswith("$") and value is not None}
    return keys | {name: each for name, each in (("env", env), ("flags", flags)) if each}
