"""The check `memory_growth`: after warm-up, a step leaves no more memory or Python objects alive than it found."""

from collections.abc import Sequence

from repro.analysis.context import CheckContext
from repro.protocol import records
from repro.results.finding import LIMIT_NAMES, CheckResult, Inconclusive, LimitSource

_DEFAULT_HOST_BYTES = 1_000_000
"""The C allocator's heaps grow by less than this in a healthy step."""
_DEFAULT_OBJECTS = 0.5


def memory_growth(context: CheckContext) -> CheckResult:
    """Compare the steady gain of a step in GPU memory, host memory and Python objects with its limit, in that order."""
    profile, invariant = context.variant.profile, context.invariant
    by_rank = [profile.parent.read_lines(records.GrowthSample, folder / records.GROWTH) for folder in profile.folders]
    job = profile.job
    steps = job.measuring.growth_steps if job.measuring else None
    if any(len(samples) != steps for samples in by_rank):
        raise profile.parent.damaged(profile.folders[0] / records.GROWTH)
    if job.training.dynamic_lengths and job.compiler.kind != "eager":
        raise Inconclusive("a compiler rightly keeps a program for each new sequence length: leave `dynamic` off")
    phrases = []
    for code, field, stated_limit, default_limit in (
        ("device_memory", "device_bytes", invariant.max, 0),
        ("host_memory", "host_bytes", invariant.max, _DEFAULT_HOST_BYTES),
        ("python_objects", "objects", invariant.max_objects, _DEFAULT_OBJECTS),
    ):
        if getattr(by_rank[0][0], field) is None:
            continue
        gains = [_steady_gain([getattr(sample, field) for sample in samples]) for samples in by_rank]
        gain, limit = max(gains), default_limit if stated_limit is None else stated_limit
        if gain > limit:
            source: LimitSource = "default" if stated_limit is None else "case"
            figures = f"{_describe(field, gain)} a step ({LIMIT_NAMES[source]} {_describe(field, limit)})"
            extent = f"{sum(other > limit for other in gains)} of {len(gains)} ranks over the limit"
            summary = f"rank {gains.index(gain)} gains {figures}, steadily for {steps} steps; the worst of {extent}"
            return CheckResult("violated", summary, gain, limit, source, code=code)
        phrases.append(_describe(field, gain))
    is_downscaled = (job.device == "cpu" and job.model.family.sizing) or profile.parent is not context.variant.memory
    model = " of a smaller model" if is_downscaled else ""
    return CheckResult("held", f"over {steps} steps{model}, the steady gain of a step is at most {', '.join(phrases)}")


def _steady_gain(samples: Sequence[int]) -> float:
    """Return the smallest slope among the thirds of a series, so that a cache that fills or one jump is no leak."""
    span = (len(samples) - 1) // 3
    ends = [samples[-1 - third * span] for third in range(4)]
    return max(0.0, min((ends[third] - ends[third + 1]) / span for third in range(3)))


def _describe(field: str, amount: float) -> str:
    if field == "objects":
        return f"{amount:.3g} Python objects"
    return f"{amount / 1e6:.3g} MB on the {field.removesuffix('_bytes')}"
