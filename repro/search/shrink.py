"""Finds a point at which a bug still shows, and at which no single dimension can take its next smaller choice."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from repro.search.outcome import Outcome

Point = dict[str, int]
"""A choice in each dimension. 0 is the smallest."""


@dataclass(frozen=True)
class Shrunk:
    point: Point
    refused: dict[str, Outcome]
    """What the next smaller choice of a dimension gives at this very point, where that was tried."""

    @property
    def untried(self) -> list[str]:
        return [name for name, choice in self.point.items() if choice and name not in self.refused]


def shrink(start: Mapping[str, int], probe: Callable[[Point], Outcome]) -> Iterator[Shrunk]:
    """The best so far: before the first probe, and after each. The caller may stop at any time. `start` shows."""
    best = Shrunk(dict(start), {})
    yield best
    for name in start:  # Boldly at first, since every later probe is the quicker for it.
        low = 0
        while low < best.point[name]:
            choice = (low + best.point[name]) // 2 if low else 0
            after = _tried(best, name, choice, probe)
            low, best = low if after.point != best.point else choice + 1, after
            yield best
    while best.untried:  # One dimension may have freed another.
        best = _tried(best, best.untried[0], best.point[best.untried[0]] - 1, probe)
        yield best


def _tried(best: Shrunk, name: str, choice: int, probe: Callable[[Point], Outcome]) -> Shrunk:
    point = best.point | {name: choice}
    outcome = probe(point)
    if outcome == "shows":
        return Shrunk(point, {})
    return Shrunk(best.point, best.refused | ({name: outcome} if choice == best.point[name] - 1 else {}))
