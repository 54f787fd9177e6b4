"""`peak_memory`: the most device memory that any rank allocated."""

from repro.base.text import gigabytes
from repro.case.invariants import Invariant
from repro.checks.evidence import Trained
from repro.checks.finding import Answer, Undecided
from repro.checks.pair import Pair

NEEDS_GPUS = "device memory can only be measured on GPUs: use --scale full"


def peak_memory(pair: Pair, invariant: Invariant) -> Answer:
    peak = _peak(pair.variant)
    limits = []
    if invariant.max is not None:
        limits.append((float(invariant.max), "the ceiling"))
    # Past the ceiling, the reference is not needed.
    if invariant.max_ratio is not None and all(peak <= limit for limit, _ in limits):
        limits.append(
            (invariant.max_ratio * _peak(pair.reference), f"{invariant.max_ratio:g} times {pair.reference.name}")
        )
    limit, source = min(limits)
    summary = f"{gigabytes(peak)} (limit {gigabytes(limit)}, {source})"
    return Answer("violated" if peak > limit else "held", summary, peak, limit)


def _peak(trained: Trained) -> int:
    peaks = [summary.peak_allocated_bytes for summary in trained.summaries]
    if None in peaks:
        raise Undecided(NEEDS_GPUS)
    return max(peak or 0 for peak in peaks)
