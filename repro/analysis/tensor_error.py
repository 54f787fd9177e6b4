"""The relative errors of the tensors in a snapshot, such as the final weights, and the result that they give.

Where every element was recorded, an error is known exactly. Where only a sample and a sketch were, it is known to lie
in a range. In both cases each element may have a slack, which is an absolute difference that does not count.
"""

import math
from dataclasses import dataclass

import numpy as np

from repro.analysis.calibration import NoiseFloor, ratio
from repro.analysis.comparison import Comparison, Tolerance
from repro.analysis.step_diff import compare_step, format_error
from repro.protocol.records import SMALL_GRADIENT
from repro.results.finding import CheckResult
from repro.results.tensors import MARGIN, Values, epsilon, norm, spacing

_OUTLIERS = 4
"""This many of a sample's largest differences may have been drawn by chance, and each would stand for thousands."""
_ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class ErrorRange:
    """What is known of one tensor's relative error."""

    lower: float
    """A violation needs this bound to be over the limit."""
    estimate: float
    upper: float
    """A pass needs this bound to be within the limit."""

    @classmethod
    def exactly(cls, error: float) -> "ErrorRange":
        """Return the range of an error that is known exactly."""
        return cls(error, error, error)

    @classmethod
    def of_distances(cls, scale: float, *distances: float) -> "ErrorRange":
        """Return the range for a lower, an estimated and an upper L2 distance, relative to `scale`."""
        return cls(*(ratio(distance, scale) if distance > 0 else 0.0 for distance in distances))

    @classmethod
    def worst(cls, ranges: list["ErrorRange"]) -> "ErrorRange":
        """Return the range of the largest of several errors, such as those of a tensor's replicas."""
        return cls(*(max(getattr(error, name) for error in ranges) for name in ("lower", "estimate", "upper")))


def relative_error(actual: Values, expected: Values, slack: Values | float, scale: float) -> float:
    """Return the L2 norm of the difference, less `slack` in each element, as a multiple of `scale`."""
    if not np.isfinite(actual).all():
        return math.inf
    return ratio(norm(np.maximum(np.abs(actual - expected) - slack, 0)), scale)


def sampled_error(
    difference: Values, slack: Values | float, stride: int, distance: float, total_slack: float, scale: float
) -> ErrorRange:
    """Return the range of a tensor's error, relative to `scale`, from its sample and its sketch.

    `difference` and `slack` belong to the sample, which has one element in every `stride`. `distance` is the L2
    distance according to the sketches, and `total_slack` is the L2 norm of the slack over all elements.
    """
    excess, sample_to_whole = np.sort(np.maximum(np.abs(difference) - slack, 0)), math.sqrt(stride)
    ceiling = max(distance * MARGIN, norm(excess))
    if not total_slack:  # The sample is needed only for a slack, which cannot be subtracted from a sketch.
        lower = max(norm(excess), distance / MARGIN)
        return ErrorRange.of_distances(scale, lower, max(lower, distance), ceiling)
    without_outliers = min(norm(excess[:-_OUTLIERS]) * sample_to_whole, ceiling)
    lower = max(norm(excess), without_outliers, distance / MARGIN - total_slack)
    # The distance that the sample does not account for lies in other elements, and may all be beyond their slack.
    unseen = math.sqrt(max(0, distance**2 - (MARGIN * norm(difference) * sample_to_whole) ** 2))
    estimate = max(lower, min(math.hypot(norm(excess) * sample_to_whole, unseen), ceiling))
    return ErrorRange.of_distances(scale, lower, estimate, estimate)


def judge_errors(ranges: dict[str, ErrorRange], tolerance: Tolerance, unit: str, sampling_note: str) -> CheckResult:
    """Return the result for the tensor whose error is largest for its limit.

    `unit` names what the errors are multiples of, such as "the gradient". If no tensor is surely over its limit and
    some limit lies inside its tensor's range, the result is inconclusive.
    """
    undecided = [name for name, error in ranges.items() if error.lower <= tolerance.rtol_of(name) < error.upper]
    errors = {name: 0.0 if name in undecided else error.estimate for name, error in ranges.items()}
    over_limit = [name for name, error in errors.items() if error > tolerance.rtol_of(name)]
    if undecided and not over_limit:
        name = max(undecided, key=lambda name: ranges[name].upper)
        between = f"between {ranges[name].lower:.2g} and {ranges[name].upper:.2g} times {unit}"
        summary = f"{name} differs by {between} ({tolerance} {tolerance.rtol_of(name):.2g})"
        is_rounding = tolerance.source != "case"
        return CheckResult("inconclusive", f"the records cannot tell: {summary}", is_too_coarse=is_rounding)

    def prominence(name: str) -> tuple[bool, float]:
        """Prefer a finite error. An infinite one only says that the reference's tensor is 0."""
        return errors[name] < math.inf, errors[name] / (tolerance.rtol_of(name) or 1)

    name = max(over_limit or errors, key=prominence)
    error, limit, differ = errors[name], tolerance.rtol_of(name), f"{len(over_limit)} of {len(errors)} tensors differ"
    if error == math.inf:
        return CheckResult("violated", f"{differ}, {name} where {unit} is 0", None, limit, tolerance.source, None, name)
    size = f"{format_error(error)} times {unit}"
    summary = f"{differ}; {name} by {size}" if over_limit else f"all {len(errors)} tensors agree, to {size} at worst"
    summary += f" ({tolerance} {limit:.3g}{sampling_note if over_limit else ''})"
    return CheckResult("violated" if over_limit else "held", summary, error, limit, tolerance.source, tensor=name)


def nonfinite_tensors(names: list[str], total: int, code: str) -> CheckResult:
    """Return the violation for the tensors of a snapshot that hold a NaN or an infinity."""
    summary = f"{len(names)} of {total} tensors are not finite, {names[0]} first"
    return CheckResult("violated", summary, tensor=names[0], code=code)


@dataclass(frozen=True)
class WeightError:
    """The error of one final weight, relative to how far training moved it in the reference."""

    error: ErrorRange
    untrained: float
    """The error that a variant would have if it had never trained."""
    slack: float
    """The error that the slack of the elements can hide, and that their weighting has hidden, in the same unit."""


def weight_errors(comparison: Comparison, tolerance: Tolerance) -> dict[str, WeightError]:
    """Return the error of each final weight. Only a stated limit applies to one whose gradient is only noise."""
    starts, ends = comparison.reference.snapshot("start"), comparison.reference.snapshot("end")
    left_out = set() if tolerance.source == "case" else comparison.noise_only
    first_gradients = compare_step(comparison, 1, "gradients") if tolerance.source == "calibration" else []
    agreeing = {diff.name for diff in first_gradients if not diff.exceeds_limit}
    errors, is_stated, steps = {}, tolerance.source == "case", comparison.reference.job.training.steps
    for name, tensor in comparison.variant.snapshot("end").items():
        if name in left_out:
            continue
        start, end = starts[name].replicas[0], ends[name].replicas[0]
        rounding = 0.0 if is_stated else spacing(end, tensor.first.dtype, ends[name].first.dtype)
        slack = rounding + (tolerance.atol if is_stated else 0.0)
        slack += _difference_of_first_updates(comparison, name) if name in agreeing else 0.0
        weighting = _element_weighting(comparison, name, len(end))
        # A pass must not claim to cover the part of the difference that the weighting leaves out.
        discounted = ratio(
            max(norm((replica - end) * (1 - weighting)) for replica in tensor.replicas), norm(end - start)
        )
        start, end, slack = start * weighting, end * weighting, slack * weighting
        update = norm(end - start)
        # The reference's other replicas count too: if they disagree, the variant cannot match them all.
        replicas = [replica * weighting for replica in [*tensor.replicas, *ends[name].replicas[1:]]]
        if not (tensor.finite() and ends[name].finite()):
            error = ErrorRange.exactly(math.inf)
        elif tensor.sketched and ends[name].sketched:
            error = _sampled_weight_error([replica - end for replica in replicas], slack, comparison, name, tolerance)
        else:
            # Each step may round a weight the other way, and in a small tensor one such element can be the whole error.
            lower, upper = (
                max(relative_error(replica, end, allowed, update) for replica in replicas)
                for allowed in (slack + (steps - 1) * rounding * weighting, slack)
            )
            error = ErrorRange(lower, upper, upper)
        hidden = ratio(norm(slack), update) + discounted
        errors[name] = WeightError(error, relative_error(start, end, slack, update), hidden)
    return errors


def reference_weight_errors(noise_floor: NoiseFloor) -> dict[str, float]:
    """Return the errors of the reference's own final weights against the precise run, if they can be compared."""
    comparison = Comparison(noise_floor.reference, noise_floor.precise, lambda: noise_floor)
    if comparison.shape_problems or not all(tensor.finite() for tensor in noise_floor.precise.snapshot("end").values()):
        return {}
    errors = weight_errors(comparison, Tolerance(0, 0, "calibration"))
    return {name: weight.error.estimate for name, weight in errors.items()}


def _difference_of_first_updates(comparison: Comparison, name: str) -> Values | float:
    """Return how far apart the two sides' first Adam updates are in each element.

    That update is the learning rate times the gradient's sign, which rounding decides where the gradient is near 0.
    """
    job, snapshots = comparison.reference.job, [side.snapshot("gradients") for side in comparison.sides]
    if job.optimizer.name == "sgd" or not all(name in snapshot for snapshot in snapshots):
        return 0.0
    gradients = [snapshot[name].replicas[0] for snapshot in snapshots]
    if job.optimizer.name == "adam":  # Unlike AdamW, Adam adds the weight decay to the gradient.
        decay = job.training.weight_decay * comparison.reference.snapshot("start")[name].replicas[0]
        gradients = [gradient + decay for gradient in gradients]
    signs = [gradient / (np.abs(gradient) + _ADAM_EPSILON) for gradient in gradients]
    difference: Values = job.training.learning_rate * np.abs(signs[0] - signs[1])
    return difference


def _sampled_weight_error(
    differences: list[Values], slack: Values, comparison: Comparison, name: str, tolerance: Tolerance
) -> ErrorRange:
    """Return the range of a final weight's error, given the difference in its sample for each replica."""
    actual, expected = (side.snapshot("end")[name] for side in comparison.sides)
    starts = [side.snapshot("start")[name].sketched[0] for side in comparison.sides]
    job, wanted, start_difference = comparison.reference.job, expected.sketched[0], starts[0].minus(starts[1])
    if tolerance.source == "case":
        total_slack = tolerance.atol * math.sqrt(math.prod(expected.first.shape))
    else:  # From equal initial weights, only the elements that were trained can have been rounded differently.
        same_start = actual.first.dtype == expected.first.dtype and not start_difference.any()
        rounded_norm = math.sqrt(wanted.totals.trained_squares) if same_start else wanted.length
        total_slack = epsilon(actual.first.dtype, expected.first.dtype) * rounded_norm
    if tolerance.source == "calibration" and job.optimizer.name != "sgd":
        total_slack += 4 * job.training.learning_rate  # A few first updates outside the sample may have changed sign.
    replicas = [(replica, start_difference) for replica in actual.sketched]
    replicas += [(replica, np.zeros_like(start_difference)) for replica in expected.sketched[1:]]
    ranges, update = [], math.sqrt(wanted.totals.update_squares)
    for difference, (replica, offset) in zip(differences, replicas, strict=True):
        # Each run weighted the sketch of its update by its own gradients, which could set equal weights apart.
        distance = min(replica.distance(wanted), norm(replica.rows[1] - wanted.rows[1] + offset))
        ranges.append(sampled_error(difference, slack, expected.first.stride, distance, total_slack, update))
    return ErrorRange.worst(ranges)


def _element_weighting(comparison: Comparison, name: str, size: int) -> Values:
    """Return how much each element of a weight counts towards its error, from 0 to 1.

    AdamW makes a full step of any gradient, even one that is only rounding error, such as that of an attention key's
    bias. So an element whose gradient is small for its tensor, in both runs, counts for less.
    """
    snapshots = (side.snapshot("gradient_rms") for side in (comparison.reference, comparison.variant))
    rms = [snapshot[name].replicas[0] for snapshot in snapshots if name in snapshot]
    if len(rms) < 2 or not np.isfinite(rms).all() or not rms[0].any():
        return np.ones(size)
    share = np.maximum(*rms) / (SMALL_GRADIENT * norm(rms[0]) / size**0.5)
    return np.where(share == 0, 1, np.minimum(share, 1) ** 2)
