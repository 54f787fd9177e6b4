"""Puts a difference into plain words, where it has a pattern."""

import math
from collections.abc import Iterable

import numpy as np

from repro.analysis.comparison import Comparison
from repro.analysis.relative_error import figure
from repro.analysis.step_diff import TensorDiff
from repro.results.history import HistoryRow
from repro.results.tensors import Values, norm


def common_factor(compared: Iterable[tuple[Values, Values, float]]) -> float | None:
    """The one number by which each of ours is theirs multiplied, to within its limit, if that is not 1."""
    known = [each for each in compared if each[0].any() or each[1].any()]
    squares = sum(float(theirs @ theirs) for _, theirs, _ in known)
    if not squares or not all(np.isfinite(ours).all() for ours, _, _ in known):
        return None
    factor = sum(float(ours @ theirs) for ours, theirs, _ in known) / squares
    fits = all(norm(ours - factor * theirs) <= limit * max(1, abs(factor)) for ours, theirs, limit in known)
    explains = sum(norm(ours - factor * theirs) ** 2 for ours, theirs, _ in known) <= (factor - 1) ** 2 * squares / 4
    return factor if fits and explains and factor and factor != 1 else None


def times(factor: float) -> str:
    """With the digits that tell it from 1, and 2.0 for 2."""
    digits = max(1, 1 - math.floor(math.log10(min(abs(factor - 1), abs(factor)))))
    return f"{round(factor, digits)} times"


def every_gradient(factor: float, pair: Comparison) -> str:
    text = f"every gradient is {times(factor)} that of {pair.reference.name}"
    jobs = (pair.variant.job, pair.reference.job)
    counts = {"the rank count": jobs[0].ranks, "the number of micro-steps": jobs[0].training.accumulation}
    counts |= {"the size of a sharding group": jobs[0].sharding.group_size}
    counts |= {f"the rank count of {pair.reference.name}": jobs[1].ranks}
    for name, number in counts.items():
        if number > 1 and math.isclose(factor, number, rel_tol=0.02):
            return f"{text}: {name}"
        if number > 1 and math.isclose(factor, 1 / number, rel_tol=0.02):
            return f"{text}: 1 over {name}"
    return text


def factor_of(compared: list[TensorDiff]) -> float | None:
    return common_factor((e.ours.sketch, e.theirs.sketch, e.limit * e.unit) for e in compared)


def on_ranks(row: HistoryRow, ranks: int) -> str:
    broken = row.entry.broken_ranks
    if not broken or len(broken) == ranks:
        return ""
    return f" on rank {broken[0]}" + f" and {len(broken) - 1} more" * (len(broken) > 1)


def of_gradients(compared: list[TensorDiff], pair: Comparison) -> str:
    """`compared` is a whole step, of which at least one departs."""
    departed = [each for each in compared if each.departs]
    first, theirs = departed[0], pair.reference.name
    if factor := factor_of(compared):
        return every_gradient(factor, pair)
    more = f"; {len(departed)} of {len(compared)} gradients differ"
    if not first.ours.finite:
        return f"the gradient of {first.name} is not finite{on_ranks(first.ours, pair.variant.job.ranks)}{more}"
    if not first.ours.sketch.any() and not first.ours.entry.spread:
        return f"{first.name} gets no gradient{more}"
    if not first.theirs.sketch.any():
        return f"{first.name} gets a gradient, and in {theirs} none{more}"
    if first.ours.entry.spread > first.limit * first.unit:
        odd = first.ours.entry.odd_rank
        return f"rank {odd} has another gradient of {first.name} than rank 0: they were not averaged{more}"
    for other in compared:
        tied = other is not first and np.array_equal(other.theirs.sketch, first.theirs.sketch)
        if tied and not np.array_equal(other.ours.sketch, first.ours.sketch):
            return f"{first.name} and {other.name} share one gradient in {theirs}, and here do not: a broken tie{more}"
    return f"the gradient of {of_one(first, pair)}{more}"


def of_one(compared: TensorDiff, pair: Comparison) -> str:
    if factor := factor_of([compared]):
        return f"{compared.name} is {times(factor)} that of {pair.reference.name}"
    return f"{compared.name} is off by {figure(compared.error)} of its length"
