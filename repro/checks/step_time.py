"""`step_time`: a step takes at most a multiple of the reference's time, beyond the noise of both."""

import math
from statistics import median

from repro.case.invariants import Invariant
from repro.results.finding import CheckResult, Inconclusive, Result
from repro.results.variant_records import VariantRecords

_FEWEST_STEPS = 5
_LEAST_NOISE = 0.02
"""Two launches differ in ways that the steps within one do not show."""


def step_time(reference: VariantRecords, variant: VariantRecords, invariant: Invariant) -> CheckResult:
    (ours, our_error), (theirs, their_error) = _median_step(variant), _median_step(reference)
    ratio, limit = ours / theirs, invariant.max_ratio or math.inf
    noise = ratio * max(_LEAST_NOISE, 3 * math.hypot(our_error, their_error))
    result: Result = "violated" if ratio - noise > limit else "held" if ratio + noise <= limit else "inconclusive"
    summary = f"{ours * 1000:.1f} ms: {ratio:.2f} +/- {noise:.2f} times {reference.name} (limit {limit:g})"
    return CheckResult(result, summary, ratio, limit, "case")


def _median_step(subject: VariantRecords) -> tuple[float, float]:
    """The median time of the slowest rank after warm-up, and its relative standard error."""
    trained = subject.measured
    steps = trained.steps[max(1, trained.job.training.warmup_steps) :]
    if trained.job.rank_0_only:
        raise Inconclusive("fake collectives take no time: use scale full")
    if trained.launched is not subject.memory:
        raise Inconclusive(f"{subject.name} did not run at its full depth")
    if len(steps) < _FEWEST_STEPS:
        raise Inconclusive(f"timing needs {_FEWEST_STEPS} steps after warm-up, and there are {len(steps)}")
    seconds = [max(rank.seconds for rank in step) for step in steps]
    middle = median(seconds)
    deviation = 1.4826 * median(abs(each - middle) for each in seconds)  # For normal noise, its standard deviation.
    return middle, 1.2533 * deviation / math.sqrt(len(seconds)) / middle
