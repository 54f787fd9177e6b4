"""`weights`: the final weights agree, measured against how far training moved them."""

import math
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from repro.analysis.calibration import NoiseFloor
from repro.analysis.comparison import Comparison
from repro.analysis.precision import MULTIPLE
from repro.analysis.relative_error import Estimate, decide, from_both, relative_error, worst
from repro.analysis.step_diff import compare_step
from repro.analysis.tolerance import Tolerance, tolerance, within_its_reach
from repro.case.invariants import Invariant
from repro.protocol.records import SMALL_GRADIENT
from repro.results.finding import CheckResult, Inconclusive
from repro.results.tensors import Values, epsilon, norm, spacing

_ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class WeightError:
    error: Estimate
    untrained: float
    """The error of a variant that never trained."""


def weights(pair: Comparison, invariant: Invariant) -> CheckResult:
    pair.require_same_shapes()
    pair.require_same_steps()
    for name, tensor in pair.reference.snapshot("end").items():
        if not tensor.finite(copies=1):
            raise Inconclusive(f"{name} is not finite in the reference, {pair.reference.name}")
    limits = tolerance(pair, invariant)
    if limits.source == "calibration" and pair.yardstick:
        limits = replace(limits, by_tensor=_calibrated(pair.yardstick))
    measured = measure(pair, limits)
    if not measured:
        raise Inconclusive("every gradient is all rounding error, so the updates are too")
    broken = [name for name, tensor in pair.variant.snapshot("end").items() if not tensor.finite()]
    answer = decide({name: each.error for name, each in measured.items()}, limits, "the update", broken, pair.basis)
    if answer.result == "held" and all(each.untrained <= limits.of(name) for name, each in measured.items()):
        raise Inconclusive("the weights moved so little that a variant that never trained would pass too")
    return within_its_reach(answer, pair, "weights")


def own_errors(yardstick: NoiseFloor) -> dict[str, float]:
    """The reference's."""
    pair = Comparison(yardstick.reference, yardstick.precise, calibration=lambda: yardstick)
    if pair.shape_problems or not all(each.finite() for each in yardstick.precise.snapshot("end").values()):
        return {}
    return {name: each.error.likely for name, each in measure(pair, Tolerance(0, 0, "calibration")).items()}


def _calibrated(yardstick: NoiseFloor) -> dict[str, float]:
    errors, steps = own_errors(yardstick), yardstick.reference.job.training.steps
    usual = median([each for each in errors.values() if each] or [0.0])
    least, cap = max(yardstick.bounds["weights"].floor, usual, yardstick.kink(steps)), yardstick.cap("weights", steps)
    return {name: MULTIPLE * min(cap, max(error, least)) for name, error in errors.items()}


def measure(pair: Comparison, limits: Tolerance) -> dict[str, WeightError]:
    starts, ends = pair.reference.snapshot("start"), pair.reference.snapshot("end")
    yardstick = pair.calibration() if limits.source == "calibration" else None
    left_out = yardstick.all_rounding if isinstance(yardstick, NoiseFloor) else set()
    agreeing = {each.name for each in compare_step(pair, 1, "gradients") if not each.departs} if yardstick else set()
    measured = {}
    for name, tensor in pair.variant.snapshot("end").items():
        if name in left_out:
            continue
        start, end = starts[name].replicas[0], ends[name].replicas[0]
        slack = limits.atol if limits.source == "case" else spacing(end, tensor.first.dtype, ends[name].first.dtype)
        slack += _first_update_apart(pair, name) if name in agreeing else 0.0
        weight = _reliability(pair, name, len(end))
        start, end, slack = start * weight, end * weight, slack * weight
        update = norm(end - start)
        # The reference's further replicas count too: if they disagree, the variant cannot match them all.
        copies = [copy * weight for copy in [*tensor.replicas, *ends[name].replicas[1:]]]
        error = Estimate.exactly(max(relative_error(copy, end, slack, update) for copy in copies))
        if not (tensor.finite() and ends[name].finite()):
            error = Estimate.exactly(math.inf)
        elif tensor.sketched and ends[name].sketched:
            error = _estimate([copy - end for copy in copies], slack, pair, name, limits)
        measured[name] = WeightError(error, relative_error(start, end, slack, update))
    return measured


def _first_update_apart(pair: Comparison, name: str) -> Values | float:
    """Adam's first update is the gradient's sign, which rounding decides where the gradient is near 0."""
    job, sides = pair.reference.job, [side.snapshot("gradients") for side in (pair.reference, pair.variant)]
    if job.optimizer.name == "sgd" or not all(name in side for side in sides):
        return 0.0
    decay = job.training.weight_decay * pair.reference.snapshot("start")[name].replicas[0]
    ours, theirs = (side[name].replicas[0] + decay * (job.optimizer.name == "adam") for side in sides)
    signs = [each / (np.abs(each) + _ADAM_EPSILON) for each in (ours, theirs)]
    apart: Values = job.training.learning_rate * np.abs(signs[0] - signs[1])
    return apart


def _estimate(differences: list[Values], slack: Values, pair: Comparison, name: str, limits: Tolerance) -> Estimate:
    """`differences` has the sample's, for each copy."""
    ours, theirs = (side.snapshot("end")[name] for side in (pair.variant, pair.reference))
    starts = [side.snapshot("start")[name].sketched[0] for side in (pair.variant, pair.reference)]
    wanted, head_start, dtypes = theirs.sketched[0], starts[0].minus(starts[1]), (ours.first.dtype, theirs.first.dtype)
    if limits.source == "case":
        all_slack = limits.atol * math.sqrt(math.prod(theirs.first.shape))
    else:  # From one start, only elements that were trained can have been rounded apart.
        alike = dtypes[0] == dtypes[1] and not head_start.any()
        all_slack = epsilon(*dtypes) * (math.sqrt(wanted.totals.trained_squares) if alike else wanted.length)
    if limits.source == "calibration":  # A few first updates outside the sample may have gone the other way.
        all_slack += 4 * pair.reference.job.training.learning_rate * (pair.reference.job.optimizer.name != "sgd")
    copies = [(each, head_start) for each in ours.sketched] + [(each, 0 * head_start) for each in theirs.sketched[1:]]
    estimates, update = [], math.sqrt(wanted.totals.update_squares)
    for difference, (copy, ahead) in zip(differences, copies, strict=True):
        # Each run weighted its update by its own gradients, which could set equal weights apart.
        distance = min(copy.distance(wanted), norm(copy.rows[1] - wanted.rows[1] + ahead))
        estimates.append(from_both(difference, slack, theirs.first.stride, distance, all_slack, update))
    return worst(estimates)


def _reliability(pair: Comparison, name: str, size: int) -> Values:
    """How much each element counts, from 0 to 1.

    AdamW makes a full step of any gradient, even one that is all rounding error, such as that of a key's
    bias. So an element whose gradient is small for its tensor, in both runs, counts for less.
    """
    snapshots = (side.snapshot("gradient_rms") for side in (pair.reference, pair.variant))
    sizes = [snapshot[name].replicas[0] for snapshot in snapshots if name in snapshot]
    if len(sizes) < 2 or not np.isfinite(sizes).all() or not sizes[0].any():
        return np.ones(size)
    share = np.maximum(*sizes) / (SMALL_GRADIENT * norm(sizes[0]) / size**0.5)
    return np.where(share == 0, 1, np.minimum(share, 1) ** 2)
