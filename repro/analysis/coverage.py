"""Judges a comparison step by step, and works out what a pass covers.

An error has three possible results. Up to its pass limit it passes, and over its limit it is a violation. The two are
the same unless the reference is so noisy that it could explain a large error. An error between them is undecided, and
a pass then covers only the steps before it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from repro.analysis.calibration import BoundedQuantity, ratio
from repro.analysis.comparison import Comparison, Tolerance, too_coarse
from repro.analysis.step_diff import TensorDiff, compare_step, factor_of, first_over_limit, format_error
from repro.protocol.records import Stage
from repro.results.finding import CheckResult, Coverage, Inconclusive
from repro.results.reader import PassRecords
from repro.results.tensors import MARGIN
from repro.utils.text import count

Describe = Callable[[list[TensorDiff], Comparison], tuple[str, str]]
"""Returns the code and the summary for the differences of one step, of which at least one exceeds its limit."""


def covering(result: CheckResult, last_step: int, smallest_errors: dict[str, float], sampled: bool) -> CheckResult:
    """Return a pass with its coverage, given the smallest relative error that would not have passed in each tensor.

    A tensor counts as covered only if it would not have passed as all zeros, which is an error of 1.
    """
    covered = {name: error for name, error in smallest_errors.items() if error < 1}
    coverage = Coverage((1, last_step), len(covered), len(smallest_errors), sampled, max(covered.values(), default=0.0))
    return replace(result, coverage=coverage, uncovered=frozenset(smallest_errors.keys() - covered.keys()))


def covering_history(result: CheckResult, values: PassRecords, further_tensors: int = 0) -> CheckResult:
    """Return a pass of a check that has looked at every parameter in the whole history, with its coverage."""
    steps, tensors = values.history.steps, len(values.history.at(0, "update")) + further_tensors
    return replace(result, coverage=Coverage((1, steps), tensors, tensors), gap=gap_after(steps, values))


def gap_after(step: int, values: PassRecords) -> str | None:
    """Return the gap in a pass whose history ends at a step, or None if that step is the last."""
    if step >= values.job.training.steps:
        return None
    return f"the history of so many tensors ends at step {step}; set max_iters to {step}, or use fewer layers"


def cut_short(passed: CheckResult, undecided: CheckResult, is_stated: bool = False) -> CheckResult:
    """Return the result for steps that passed, followed by an undecided one.

    If that one is still within its limit, or the case's own limit has been met, this is a pass with a gap.
    """
    assert passed.coverage is not None, "the caller has worked it out"
    if not is_stated and (undecided.value is None or undecided.value > (undecided.limit or 0)):
        return undecided
    gap = f"{undecided.summary}, or set max_iters to {passed.coverage.steps[1]}"
    summary = f"{passed.summary}. The rest is undecided: {undecided.summary}"
    return replace(passed, summary=summary, gap=gap, is_too_coarse=undecided.is_too_coarse)


def judge_steps(
    comparison: Comparison, stage: Stage, describe: Describe, stated: Tolerance | None = None, first_step: int = 1
) -> CheckResult:
    """Judge the gradients or the weights of every step from `first_step` on, by their sketches.

    A `stated` tolerance passes any error within it, even one that the reference's noise does not explain.
    """
    quantity: BoundedQuantity = "weights" if stage == "update" else "gradients"
    tolerance, steps = comparison.tolerance(quantity), comparison.steps_compared
    smallest_errors: dict[str, float] = {}
    nearest: list[TensorDiff] = []
    undecided = None
    for step in range(first_step, steps + 1):
        _require_finite_reference(comparison.reference, step, stage)
        diffs = [_widened(diff, stated) if stated else diff for diff in compare_step(comparison, step, stage)]
        problem = _problem_in(diffs, comparison, tolerance, quantity, describe)
        # Without a calibration, nothing bounds how far two runs drift apart once they have begun to.
        may_have_drifted = undecided and tolerance.source == "default" and problem and problem.value is not None
        if problem and problem.result == "violated" and (factor_of(diffs) or not may_have_drifted):
            return problem
        undecided = undecided or problem
        for diff in (diff for diff in diffs if diff.size and not undecided):
            smallest = MARGIN * diff.pass_limit * diff.unit / diff.size
            smallest_errors[diff.name] = max(smallest, smallest_errors.get(diff.name, 0.0))
            nearest = [max([*nearest, diff], key=lambda diff: ratio(diff.error, diff.limit))]
    if not nearest:
        nothing = f"the reference, {comparison.reference.name}, has no {quantity} to compare with"
        return undecided or CheckResult("inconclusive", nothing)
    last_step = undecided.step - 1 if undecided and undecided.step else steps
    (worst,), noun = nearest, "the update" if stage == "update" else "the gradient"
    which = "the first" if last_step < comparison.variant.job.training.steps else "all"
    figures = f"{format_error(worst.error)} times {noun} at worst ({tolerance} {worst.limit:.2g})"
    summary = f"{which} {count(last_step, 'step')} agree, to {figures}"
    passed = CheckResult("held", summary, worst.error, worst.limit, tolerance.source, tensor=worst.name)
    # A tensor that the reference never trains is covered too, since any gradient or update of it would be an error.
    by_tensor = dict.fromkeys(comparison.reference.history.at(0, "update"), 0.0) | smallest_errors
    passed = covering(passed, last_step, by_tensor | dict.fromkeys(comparison.noise_only, math.inf), sampled=False)
    if undecided:
        return cut_short(passed, undecided, stated is not None)
    return replace(passed, gap=gap_after(steps, comparison.variant))


def _require_finite_reference(reference: PassRecords, step: int, stage: Stage) -> None:
    if names := [name for name, row in reference.history.at(step, stage).items() if not row.finite]:
        what = f"the gradient of {names[0]}" if stage == "gradients" else names[0]
        raise Inconclusive(f"{what} is not finite in the reference, {reference.name}")


def _widened(diff: TensorDiff, stated: Tolerance) -> TensorDiff:
    """Return the difference with limits that are no lower than a stated tolerance, as far as a sketch can tell."""
    allowed = stated.rtol * diff.size + stated.atol * math.sqrt(diff.expected.entry.elements)
    limit = ratio(MARGIN * allowed, diff.unit)
    return replace(diff, limit=max(diff.limit, limit), pass_limit=max(diff.pass_limit, limit))


def _problem_in(
    diffs: list[TensorDiff], comparison: Comparison, tolerance: Tolerance, quantity: BoundedQuantity, describe: Describe
) -> CheckResult | None:
    """Return a violated or an inconclusive result for the differences of one step, or None if they all pass."""
    if all(diff.error <= diff.pass_limit for diff in diffs):
        return None
    exceeds_limit = first_over_limit(diffs) is not None
    judged = diffs if exceeds_limit else [replace(diff, limit=diff.pass_limit) for diff in diffs]
    first = next(diff for diff, as_judged in zip(diffs, judged, strict=True) if as_judged.exceeds_limit)
    value = first.error if math.isfinite(first.error) else None
    figures = f" (error {format_error(value)}, {tolerance} {first.limit:.2g})" if value else ""
    code, text = describe(judged, comparison)
    summary = f"at step {first.step}, {text}{figures}"
    result = CheckResult("violated", summary, value, first.limit, tolerance.source, first.step, first.name, code)
    if not exceeds_limit:
        return too_coarse(result)
    # Rounding cannot scale every gradient by one factor.
    is_scaled = quantity == "gradients" and factor_of(diffs)
    return result if is_scaled else comparison.unless_limit_is_unproven(result, quantity)
