"""Finds the two neighbouring builds between which a bug came or went."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from repro.search.outcome import Outcome

_TELLING = ("shows", "passes")


@dataclass(frozen=True)
class Boundary:
    kind: Literal["break", "fix", "no_change", "undecided"]
    before: int
    after: int
    """Any builds between the two could not be told either way."""


def bisect(builds: int, probe: Callable[[int], Outcome]) -> Boundary:
    """Builds are numbered from the oldest. None is probed twice. Of several changes it finds one."""
    low, high = 0, builds - 1
    old, new = probe(low), probe(high)
    if old not in _TELLING or new not in _TELLING:
        return Boundary("undecided", low, high)
    if old == new:
        return Boundary("no_change", low, high)
    skipped: list[int] = []
    while (build := _most_telling(low, high, skipped)) is not None:
        outcome = probe(build)
        if outcome == old:
            low = build
        elif outcome == new:
            high = build
        else:
            skipped.append(build)
    return Boundary("break" if new == "shows" else "fix", low, high)


def _most_telling(low: int, high: int, skipped: list[int]) -> int | None:
    """The middle of the longest untried stretch: broken builds come in rows."""
    fences = [low, *sorted(each for each in skipped if low < each < high), high]
    start, end = max(pairwise(fences), key=lambda pair: pair[1] - pair[0])
    return (start + end) // 2 if end - start > 1 else None
