"""`memory_growth`: once warm, a step leaves no more behind than it found."""

from collections.abc import Sequence

from repro.case.invariants import Invariant
from repro.protocol import records
from repro.results.finding import LIMIT, CheckResult, Inconclusive, LimitSource
from repro.results.variant_records import VariantRecords

_HOST_BYTES = 1_000_000
"""The C allocator's heaps creep by less than this in a healthy step."""
_OBJECTS = 0.5


def memory_growth(reference: VariantRecords, variant: VariantRecords, invariant: Invariant) -> CheckResult:
    trained = variant.measured
    ranks = [trained.launched.read_lines(records.GrowthSample, folder / records.GROWTH) for folder in trained.folders]
    steps = trained.job.measuring.growth_steps if trained.job.measuring else None
    if any(len(each) != steps for each in ranks):
        raise trained.launched.damaged(trained.folders[0] / records.GROWTH)
    if trained.job.training.dynamic_lengths and trained.job.compiler.kind != "eager":
        raise Inconclusive("a compiler rightly keeps a program for each new sequence length: leave `dynamic` off")
    limits = {
        "device_bytes": invariant.max or 0,
        "host_bytes": _HOST_BYTES if invariant.max is None else invariant.max,
        "objects": _OBJECTS if invariant.max_objects is None else invariant.max_objects,
    }
    phrases = []
    for field, limit in limits.items():
        series = [[getattr(sample, field) for sample in each] for each in ranks]
        if series[0][0] is None:
            continue
        gain, rank = max((steady_gain(each), -rank) for rank, each in enumerate(series))
        phrase = _phrase(field, gain)
        if gain > limit:
            source: LimitSource = (
                "default" if (invariant.max_objects if field == "objects" else invariant.max) is None else "case"
            )
            summary = f"rank {-rank} gains {phrase} a step ({LIMIT[source]} {_phrase(field, limit)})"
            return CheckResult("violated", summary, gain, limit, source)
        phrases.append(phrase)
    shrunk = (
        trained.job.device == "cpu" and trained.job.model.kind == "litgpt"
    ) or trained.launched is not variant.memory
    smaller = " of a smaller model" * shrunk
    return CheckResult(
        "held", f"over {steps} steps{smaller}, the steady gain of a step is at most {', '.join(phrases)}"
    )


def steady_gain(samples: Sequence[int]) -> float:
    """The smallest slope of the three thirds: a cache that fills, or a single jump, is no leak."""
    span = (len(samples) - 1) // 3
    return max(0.0, min((samples[-1 - n * span] - samples[-1 - (n + 1) * span]) / span for n in range(3)))


def _phrase(field: str, amount: float) -> str:
    if field == "objects":
        return f"{amount:.3g} Python objects"
    return f"{amount / 1e6:.3g} MB on the {field.removesuffix('_bytes')}"
