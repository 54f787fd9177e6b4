"""The history of a pass: a sketch of every module output, gradient and weight at every step.

A sketch is a short vector of signed sums of a tensor's elements. Its L2 norm estimates the tensor's, and the distance
between two sketches estimates the distance between the two tensors.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, HistoryEntry, Stage
from repro.results.tensors import Values, norm


@dataclass(frozen=True)
class HistoryRow:
    """The sketch of one tensor at one step, taken from its first replica, with what is known of the other replicas."""

    entry: HistoryEntry
    sketch: Values

    @property
    def norm(self) -> float:
        """An estimate of the tensor's L2 norm."""
        return norm(self.sketch)

    @property
    def finite(self) -> bool:
        """Whether every element is finite on every rank."""
        return not self.entry.broken_ranks and bool(np.isfinite(self.sketch).all())

    def distance(self, other: "HistoryRow") -> float:
        """Return a lower bound on the L2 distance from `other` of the replica that is furthest from it.

        Only the first replicas have sketches, so the bound for the rest follows from the triangle inequality.
        """
        if not (self.finite and other.finite):
            return np.inf
        first_replica = norm(self.sketch - other.sketch)
        return max(first_replica, self.entry.spread - other.entry.spread - first_replica)


class History:
    """The sketches of one pass, by step, stage and name. `steps` is the number of steps that they cover."""

    def __init__(
        self, entries: list[HistoryEntry], sketches: NDArray[np.floating], output_modules: Sequence[str] = ()
    ) -> None:
        """Index the sketches, or raise ValueError unless there is one for each entry.

        `output_modules` are the modules that the model defines first and runs last.
        """
        if sketches.shape != (len(entries), BUCKETS):
            raise ValueError("the sketches do not match their index")
        self._rows: dict[tuple[int, Stage], dict[str, HistoryRow]] = defaultdict(dict)
        for entry, sketch in zip(entries, sketches.astype(np.float64), strict=True):
            self._rows[entry.step, entry.stage][entry.name] = HistoryRow(entry, sketch)
        self.steps = len({entry.step for entry in entries} - {0})
        self.output_prefixes = tuple(f"{module}." for module in output_modules)

    def at(self, step: int, stage: Stage) -> dict[str, HistoryRow]:
        """Return the rows of one stage of one step, by name. The initial weights are the update of step 0."""
        return self._rows.get((step, stage), {})

    def row(self, step: int, stage: Stage, name: str) -> HistoryRow:
        """Return one row, or zeros if there is none, because wrappers give an unused gradient as None or as zeros."""
        return self.at(step, stage).get(name) or HistoryRow(HistoryEntry(step, stage, name, 0), np.zeros(BUCKETS))


def in_execution_order(
    names: Iterable[str], stage: Stage, histories: Iterable[History], first_uses: Sequence[str] = ()
) -> list[str]:
    """Sort parameter names by their use in the forward, or for gradients in reverse, as the backward reaches them.

    The order is that of `first_uses`, and then the order in which the modules returned in the first history that has
    module outputs. Failing both, it is the order of definition with the model's output modules moved to the end.
    """
    returned: dict[str, HistoryRow] = {}
    output_prefixes: tuple[str, ...] = ()
    for history in histories:
        output_prefixes += history.output_prefixes
        if returned := history.at(1, "forward"):
            break
    module_positions = {module: position for position, module in enumerate(returned)}
    use_positions = {name: position for position, name in enumerate(first_uses)}

    def position(name: str) -> tuple[int, int]:
        module = name
        while module and module not in module_positions:
            module = module.rpartition(".")[0]
        last = len(module_positions) + int(name.startswith(output_prefixes))
        return use_positions.get(name, len(use_positions)), module_positions.get(module, last)

    ordered = sorted(names, key=position)
    return ordered[::-1] if stage == "gradients" else ordered
