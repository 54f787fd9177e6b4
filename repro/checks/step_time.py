"""The check `step_time`: a step takes at most a multiple of the reference's time, allowing for the noise of both."""

import math
from statistics import median

from repro.analysis.context import CheckContext
from repro.results.finding import CheckResult, Inconclusive, Result
from repro.results.variant_records import VariantRecords

_FEWEST_STEPS = 5
_LEAST_NOISE = 0.02
"""The least relative noise that is assumed, because two launches differ in ways that the steps of one do not show."""


def step_time(context: CheckContext) -> CheckResult:
    """Compare the ratio of the median step times with `max_ratio`. A limit within the noise is inconclusive."""
    seconds, error = _median_step(context.variant)
    reference_seconds, reference_error = _median_step(context.reference)
    ratio, limit = seconds / reference_seconds, context.invariant.max_ratio or math.inf
    noise = ratio * max(_LEAST_NOISE, 3 * math.hypot(error, reference_error))
    result: Result = "violated" if ratio - noise > limit else "held" if ratio + noise <= limit else "inconclusive"
    times = f"{ratio:.2f} +/- {noise:.2f} times {context.reference.name}"
    return CheckResult(result, f"a step takes {seconds * 1000:.1f} ms: {times} (limit {limit:g})", ratio, limit, "case")


def _median_step(variant: VariantRecords) -> tuple[float, float]:
    """Return the median time of the slowest rank after warm-up, and the relative standard error of that median."""
    profile = variant.profile
    steps = profile.steps[max(1, profile.job.training.warmup_steps) :]
    if profile.job.rank_0_only:
        raise Inconclusive("only rank 0 ran, behind fake collectives: use --scale full, with a GPU for each rank")
    if profile.parent is not variant.memory:
        raise Inconclusive(f"{variant.name} did not run at its full depth")
    if len(steps) < _FEWEST_STEPS:
        flags = f"set both flags, such as warmup_iters: 5 and max_iters: {5 + _FEWEST_STEPS}"
        raise Inconclusive(f"timing needs {_FEWEST_STEPS} steps after warm-up, and there are {len(steps)}; {flags}")
    times = [max(rank.seconds for rank in step) for step in steps]
    middle = median(times)
    # For normal noise, the first factor turns the median absolute deviation into the standard deviation, and the
    # second turns the standard error of a mean into that of a median.
    deviation = 1.4826 * median(abs(seconds - middle) for seconds in times)
    return middle, 1.2533 * deviation / math.sqrt(len(times)) / middle
