"""Compares the sketches of one step with the reference's, and names the pattern in a difference if it has one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from repro.analysis.calibration import (
    BOUNDS,
    LARGEST_PASS,
    MULTIPLE,
    BoundedQuantity,
    RoundingError,
    ratio,
)
from repro.analysis.comparison import Comparison
from repro.protocol.records import Stage
from repro.results.history import HistoryRow
from repro.results.tensors import Values, epsilon, norm

_FLIPS = 4
"""This many elements of a tensor may take an Adam step in the other direction, because their gradients were near 0."""


@dataclass(frozen=True, eq=False)
class TensorDiff:
    """The difference between the variant and the reference in one tensor at one step."""

    name: str
    step: int
    actual: HistoryRow
    expected: HistoryRow
    error: float
    limit: float
    unit: float
    """What the error and the limit are relative to: the L2 norm of the reference's tensor, or of a weight's update."""
    pass_limit: float = 0.0
    """The largest error that passes. It is lower than `limit` where the reference is very noisy."""
    size: float = 0.0
    """The L2 norm of the reference's tensor or update. `unit` is larger for one that is measured against others."""

    @property
    def exceeds_limit(self) -> bool:
        """Whether the error is more than rounding explains."""
        return self.error > self.limit


def first_over_limit(diffs: list[TensorDiff]) -> TensorDiff | None:
    """Return the first of the differences that exceeds its limit, if any does."""
    return next((diff for diff in diffs if diff.exceeds_limit), None)


def compare_step(comparison: Comparison, step: int, stage: Stage, allow_flips: bool = True) -> list[TensorDiff]:
    """Compare every tensor at one stage of a step, in the order of execution.

    Tensors that are not finite in the reference are left out. With `allow_flips`, the limit of a weight allows for a
    few Adam steps in the other direction.
    """
    variant, reference, noise_floor = comparison.variant.history, comparison.reference.history, comparison.noise_floor
    if stage == "forward":
        same_batch_size = len({side.job.training.micro_batch_size for side in comparison.sides}) == 1
        names = [name for name in reference.at(step, stage) if same_batch_size and name in variant.at(step, stage)]
        if names and any(side.job.sharding.tp_size > 1 for side in comparison.sides):
            names = reference.outputs_like(variant, step)
    else:
        names = comparison.in_execution_order(reference.at(step, stage) | variant.at(step, stage), stage)
    quantity: BoundedQuantity = "weights" if stage == "update" else "gradients"
    errors = noise_floor.errors(stage, step) if noise_floor else {}
    uncalibrated = RoundingError(0.0, 0.0, assumed=BOUNDS[comparison.precision][quantity].default / MULTIPLE)
    passed_on = max(_error_passed_on(comparison, step, stage), comparison.norm_error(step))
    noise_only = set() if stage == "forward" else comparison.noise_only
    typical = reference.typical_element(step, stage) if noise_only or comparison.routes else 0.0
    may_be_unused = comparison.routes and comparison.choice_error(step)  # An expert can lose or gain its only token.
    gated = reference.gated(step) if stage == "gradients" else set()
    gated_error = comparison.gated_error(step) if gated else 0.0
    diffs = []
    for name in names:
        actual, expected = variant.row(step, stage, name), reference.row(step, stage, name)
        if not expected.finite:
            continue
        size, rounding = reference.size(step, stage, name), errors.get(name, uncalibrated)
        scale, elements = max(rounding.scale, size), max(actual.entry.elements, expected.entry.elements)
        if name in noise_only or (may_be_unused and not size):
            scale = max(scale, typical * math.sqrt(elements))
        limit = MULTIPLE * max(rounding.assumed, passed_on, gated_error if name in gated else 0.0) * scale
        # A gradient may have shrunk far below its scale, and what passes is still only a share of its present size.
        pass_limit = min(limit, LARGEST_PASS[quantity] * (size if size and name not in noise_only else scale))
        if stage == "update" and name in noise_only:  # Adam may move it as far as any other weight, in any direction.
            limit = pass_limit = MULTIPLE * scale
        if may_be_unused and not size and stage != "forward":  # Whatever a token gives it is undecided.
            limit = max(limit, MULTIPLE * actual.distance(expected)) if actual.finite else limit
        if stage == "update":
            slack = _rounding_of_weight(comparison, expected, step, allow_flips)
            limit, pass_limit = limit + slack, pass_limit + slack
        if stage == "gradients" and name in errors and not may_be_unused and _is_missing(actual, expected, rounding):
            limit = pass_limit = min(pass_limit, size / 2)
        other_size = stage == "forward" and actual.entry.elements != expected.entry.elements
        distance = math.inf if other_size else actual.distance(expected)
        unit = (size if size > pass_limit else scale) or limit
        error, limit, pass_limit = (ratio(amount, unit) for amount in (distance, limit, pass_limit))
        diffs.append(TensorDiff(name, step, actual, expected, error, limit, unit, pass_limit, size))
    return diffs


def _error_passed_on(comparison: Comparison, step: int, stage: Stage) -> float:
    """Return the relative error that a stage takes over from earlier ones, or from discrete choices that were close."""
    if stage != "update":
        return max(comparison.inherited_error(step), comparison.choice_error(step))
    # If a share of a gradient's elements change sign, Adam's update is off by about the square root of that share.
    error = comparison.amplified_error(step)
    return error if comparison.reference.job.optimizer.name == "sgd" else max(error, math.sqrt(error))


def _is_missing(actual: HistoryRow, expected: HistoryRow, rounding: RoundingError) -> bool:
    """Return whether the variant lacks a gradient that the reference has right, however small it is beside others."""
    may_cancel = actual.entry.elements == 1  # A single number can round to exactly 0.
    return not (actual.sketch.any() or may_cancel) and MULTIPLE * rounding.measured * rounding.scale < expected.norm


def _rounding_of_weight(comparison: Comparison, expected: HistoryRow, step: int, allow_flips: bool) -> float:
    """Return the L2 distance that comes of storing a weight in its dtype, and of Adam steps in the other direction."""
    job, dtypes = comparison.reference.job, (comparison.reference.dtype, comparison.variant.dtype)
    storage = epsilon(*dtypes) * expected.norm
    if dtypes[0] == dtypes[1] != "float32":  # In one 16-bit dtype, all but a few elements are rounded alike.
        storage *= min(1, math.sqrt(_FLIPS * step / max(1, expected.entry.elements)))
    can_flip = allow_flips and job.optimizer.name != "sgd"
    return storage + (2 * job.training.learning_rate * math.sqrt(_FLIPS) if can_flip else 0.0)


def common_factor(tensors: Iterable[tuple[Values, Values, float]]) -> float | None:
    """Return the one factor, other than 0 or 1, by which every actual tensor is its expected one scaled, or None.

    Each of `tensors` is the actual values, the expected ones and the limit on their distance. The least-squares factor
    must bring every tensor within its limit, and must explain most of the difference.
    """
    nonzero = [(actual, expected, limit) for actual, expected, limit in tensors if actual.any() or expected.any()]
    squares = sum(float(expected @ expected) for _, expected, _ in nonzero)
    if not squares or not all(np.isfinite(actual).all() for actual, _, _ in nonzero):
        return None
    factor = sum(float(actual @ expected) for actual, expected, _ in nonzero) / squares
    residuals = [(norm(actual - factor * expected), limit) for actual, expected, limit in nonzero]
    fits = all(residual <= limit * max(1, abs(factor)) for residual, limit in residuals)
    explains = sum(residual**2 for residual, _ in residuals) <= (factor - 1) ** 2 * squares / 4
    return factor if fits and explains and factor not in (0, 1) else None


def factor_of(diffs: list[TensorDiff]) -> float | None:
    """Return the `common_factor` of the sketches in these differences."""
    return common_factor((diff.actual.sketch, diff.expected.sketch, diff.limit * diff.unit) for diff in diffs)


def format_error(error: float) -> str:
    """Format a relative error with two significant digits, or from 10 on as a whole number."""
    return f"{error:.2g}" if error < 10 else f"{error:.0f}"


def format_factor(factor: float) -> str:
    """Format a factor as "2.0 times" or "1.013 times", with enough digits to tell it from 0 and from 1."""
    digits = max(1, 1 - math.floor(math.log10(min(abs(factor - 1), abs(factor)))))
    return f"{round(factor, digits)} times"


def on_ranks(row: HistoryRow, rank_count: int) -> str:
    """Return a phrase such as " on rank 1" for the ranks on which a tensor is not finite, unless it is all of them."""
    ranks = row.entry.broken_ranks
    if not ranks or len(ranks) == rank_count:
        return ""
    return f" on rank {ranks[0]} and {len(ranks) - 1} more" if ranks[1:] else f" on rank {ranks[0]}"


def describe_scaling(factor: float, comparison: Comparison) -> tuple[str, str]:
    """Return the code and the summary for gradients that are all scaled by one factor.

    If the factor or its reciprocal equals a count that gradients are averaged over, the summary names that count.
    """
    job, reference = comparison.variant.job, comparison.reference
    summary = f"every gradient is {format_factor(factor)} that of {reference.name}"
    counts = [
        ("scaled_by_rank_count", "the rank count", job.ranks),
        ("scaled_by_other_factor", "the number of micro-steps", job.training.accumulation),
        ("scaled_by_other_factor", "the size of a sharding group", job.sharding.group_size),
        ("scaled_by_other_factor", "the size of a tensor-parallel group", job.sharding.tp_size),
        ("scaled_by_rank_count", f"the rank count of {reference.name}", reference.job.ranks),
    ]
    for code, name, count in counts:
        if count > 1 and math.isclose(factor, count, rel_tol=0.02):
            return code, f"{summary}: {name}"
        if count > 1 and math.isclose(factor, 1 / count, rel_tol=0.02):
            return code, f"{summary}: 1 over {name}"
    return "scaled_by_other_factor", summary


def describe_gradients(diffs: list[TensorDiff], comparison: Comparison) -> tuple[str, str]:
    """Return the code and the summary for the gradients of a whole step, of which at least one exceeds its limit."""
    if factor := factor_of(diffs):
        return describe_scaling(factor, comparison)
    over_limit = [diff for diff in diffs if diff.exceeds_limit]
    code, summary = _describe_gradient(over_limit[0], diffs, comparison)
    return code, f"{summary}; {len(over_limit)} of {len(diffs)} gradients differ"


def _describe_gradient(diff: TensorDiff, diffs: list[TensorDiff], comparison: Comparison) -> tuple[str, str]:
    """Return the code and the summary for one wrong gradient, which is among the `diffs` of its step."""
    name, actual, expected, reference = diff.name, diff.actual, diff.expected, comparison.reference.name
    if not actual.finite:
        ranks = on_ranks(actual, comparison.variant.job.ranks)
        return "nonfinite_gradient", f"the gradient of {name} is not finite{ranks}"
    if not actual.sketch.any() and not actual.entry.spread:
        return "missing_gradient", f"{name} gets no gradient"
    if not expected.sketch.any():
        return "unexpected_gradient", f"{name} gets a gradient, and in {reference} none"
    if actual.entry.spread > diff.limit * diff.unit:
        summary = f"rank {actual.entry.odd_rank} holds a different gradient of {name} than rank 0"
        return "not_averaged", f"{summary}: they were not averaged"
    for other in diffs:
        is_tied = other is not diff and np.array_equal(other.expected.sketch, expected.sketch)
        if is_tied and not np.array_equal(other.actual.sketch, actual.sketch):
            summary = f"{name} and {other.name} share one gradient in {reference}, and here do not"
            return "broken_tie", f"{summary}: a broken tie"
    return "gradient_mismatch", f"the gradient of {describe_tensor(diff, comparison)}"


def describe_tensor(diff: TensorDiff, comparison: Comparison) -> str:
    """Return a phrase that begins with the tensor's name and gives its factor, or else its relative error."""
    if factor := factor_of([diff]):
        return f"{diff.name} is {format_factor(factor)} that of {comparison.reference.name}"
    return f"{diff.name} is off by {format_error(diff.error)} of its own magnitude"
