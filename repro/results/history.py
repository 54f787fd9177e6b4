"""The history of a pass: a sketch of every module output, gradient and weight at every step.

A sketch is a short vector of signed sums of a tensor's elements. Its L2 norm estimates the tensor's, and the distance
between two sketches estimates the distance between the two tensors.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, HistoryEntry, Stage
from repro.results.tensors import Values, norm

_GATED_GROWTH = 10


@dataclass(frozen=True)
class HistoryRow:
    """The sketch of one tensor at one step, taken from its first replica, with what is known of the other replicas."""

    entry: HistoryEntry
    stored: NDArray[np.floating]
    """The sketch as it was recorded, which takes half the memory."""

    @property
    def sketch(self) -> Values:
        """The sketch of the first replica."""
        return self.stored.astype(np.float64)

    @cached_property
    def norm(self) -> float:
        """An estimate of the tensor's L2 norm."""
        return norm(self.sketch)

    @cached_property
    def finite(self) -> bool:
        """Whether every element is finite on every rank."""
        return not self.entry.broken_ranks and bool(np.isfinite(self.stored).all())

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
        for entry, sketch in zip(entries, sketches, strict=True):
            self._rows[entry.step, entry.stage][entry.name] = HistoryRow(entry, sketch)
        self.steps = len({entry.step for entry in entries} - {0})
        self.output_prefixes = tuple(f"{module}." for module in output_modules)

    def continued_by(self, later: "History") -> "History":
        """Return this history, followed by the steps of another that come after its own."""
        rows = [row for by_name in self._rows.values() for row in by_name.values()]
        rows += [row for (step, _), by_name in later._rows.items() if step > self.steps for row in by_name.values()]
        sketches = np.array([row.stored for row in rows]).reshape(-1, BUCKETS)
        return History([row.entry for row in rows], sketches, [prefix[:-1] for prefix in self.output_prefixes])

    def at(self, step: int, stage: Stage) -> dict[str, HistoryRow]:
        """Return the rows of one stage of one step, by name. The initial weights are the update of step 0."""
        return self._rows.get((step, stage), {})

    def row(self, step: int, stage: Stage, name: str) -> HistoryRow:
        """Return one row, or zeros if there is none, because wrappers give an unused gradient as None or as zeros."""
        return self.at(step, stage).get(name) or HistoryRow(HistoryEntry(step, stage, name, 0), np.zeros(BUCKETS))

    def outputs_like(self, other: "History", step: int) -> list[str]:
        """Return the modules whose output has as many elements in both. Tensor parallelism leaves a part of others."""
        sizes = {name: row.entry.elements for name, row in other.at(step, "forward").items()}
        return [name for name, row in self.at(step, "forward").items() if sizes.get(name) == row.entry.elements]

    def size(self, step: int, stage: Stage, name: str) -> float:
        """Return the L2 norm of an output or a gradient, or for a weight that of its whole update up to the step."""
        row = self.row(step, stage, name)
        return row.distance(self.row(0, stage, name)) if stage == "update" else row.norm

    def typical_element(self, step: int, stage: Stage) -> float:
        """Return the median over the tensors of a stage of the root mean square of their elements, by `size`."""
        rows = self.at(step, stage).items()
        sizes = [self.size(step, stage, name) / math.sqrt(row.entry.elements or 1) for name, row in rows]
        return median([size for size in sizes if 0 < size < math.inf] or [0.0])

    def drift_from(self, other: "History", step: int) -> float:
        """Return how far the weights after a step lie from those of `other`, relative to their L2 norm.

        That is the largest such distance of any one weight, or of all together. A weight that consists mostly of its
        updates, as a bias that began at 0 does, counts only among all.
        """
        actual, expected = self.at(step, "update"), other.at(step, "update")
        distances = {
            name: actual[name].distance(row) for name, row in expected.items() if name in actual and row.finite
        }
        if not step or not (size := math.hypot(*(expected[name].norm for name in distances))):
            return 0.0
        settled = [name for name in distances if 2 * other.size(step, "update", name) < expected[name].norm]
        return max(
            [math.hypot(*distances.values()) / size, *(distances[name] / expected[name].norm for name in settled)]
        )

    def gated(self, step: int) -> set[str]:
        """Return the parameters whose gradient at a step is many times that of step 1.

        Such a gradient passes through weights that began near 0, as those of LayerScale and LoRA do.
        """
        rows = self.at(step, "gradients").items()
        return {name for name, row in rows if row.norm > _GATED_GROWTH * self.row(1, "gradients", name).norm}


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
