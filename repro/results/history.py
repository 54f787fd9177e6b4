"""A pass's sketches, by step and stage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, HistoryEntry, Stage
from repro.results.tensors import Values, norm


@dataclass(frozen=True)
class HistoryRow:
    entry: HistoryEntry
    sketch: Values

    @property
    def length(self) -> float:
        return norm(self.sketch)

    @property
    def finite(self) -> bool:
        return not self.entry.broken_ranks and bool(np.isfinite(self.sketch).all())

    def distance(self, other: "HistoryRow") -> float:
        """Of the replica that is furthest from its counterpart in `other`, at least."""
        if not (self.finite and other.finite):
            return np.inf
        own = norm(self.sketch - other.sketch)
        return max(own, self.entry.spread - other.entry.spread - own)


class History:
    def __init__(self, entries: list[HistoryEntry], sketches: NDArray[np.floating]) -> None:
        """Raises ValueError if the two do not fit."""
        if sketches.shape != (len(entries), BUCKETS):
            raise ValueError("arrays of another size")
        self._rows: dict[tuple[int, Stage], dict[str, HistoryRow]] = defaultdict(dict)
        for entry, sketch in zip(entries, sketches.astype(np.float64), strict=True):
            self._rows[entry.step, entry.stage][entry.name] = HistoryRow(entry, sketch)
        self.steps = len({entry.step for entry in entries} - {0})

    def at(self, step: int, stage: Stage) -> dict[str, HistoryRow]:
        return self._rows.get((step, stage), {})

    def row(self, step: int, stage: Stage, name: str) -> HistoryRow:
        """Zeros where there is none: wrappers differ in giving None or zeros for a gradient."""
        return self.at(step, stage).get(name) or HistoryRow(HistoryEntry(step, stage, name, 0), np.zeros(BUCKETS))


def in_order(names: Iterable[str], stage: Stage, histories: Iterable[History], used: Sequence[str] = ()) -> list[str]:
    """Parameters in the order of their use, which the backward reverses.

    That is `used`, or else the order in which their modules returned. Where none was watched it is the order of
    definition, except that LitGPT defines its head first.
    """
    returned = next(filter(None, (each.at(1, "forward") for each in histories)), {})
    places = {module: place for place, module in enumerate(returned)}

    def place(name: str) -> int:
        owner = name
        while owner and owner not in places:
            owner = owner.rpartition(".")[0]
        return places.get(owner, len(places) + name.startswith("lm_head."))

    uses = {name: index for index, name in enumerate(used)}
    ordered = sorted(names, key=lambda name: (uses.get(name, len(uses)), place(name)))
    return ordered[::-1] if stage == "gradients" else ordered
