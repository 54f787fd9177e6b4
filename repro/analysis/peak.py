"""A variant's peak of allocated GPU memory, and how it compares with a limit.

The figure flows one way. The worker writes it to `memory.json`, `peak_of` reads it into a `Peak`, and `Peak.value`
becomes the `value` of a finding, while the `Peak` itself goes into the verdict's memory table. After running out of
memory there is no such file, and the figure comes from the allocation that failed or from further launches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from repro.case.invariants import Invariant
from repro.protocol import records
from repro.results.finding import CheckResult, Inconclusive, Result, attempt
from repro.results.reader import PassRecords
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import gigabytes, listing

STRAIGHTNESS = 0.02
"""The relative uncertainty of an extrapolated peak.

The line through the two shallower launches and the line through the two deeper ones must end at most this far apart.
"""
ACCURACY = 0.005
"""The share by which a virtual GPU's allocated memory may differ from a real one's. docs/virtual-gpu.md has figures."""
_NCCL_MARGIN_BYTES = 3 * 10**9
"""What NCCL's buffers may take of a real GPU, beyond all that a virtual GPU sets aside."""


@dataclass(frozen=True)
class Peak:
    """The most GPU memory that a variant had allocated at once. All sizes are in bytes."""

    allocated: int
    """The peak of allocated memory. If the variant ran out of memory, this is only a lower bound on its need."""
    basis: Literal["measured", "extrapolated", "out_of_memory"] = "measured"
    """Whether the peak was measured, extrapolated from three depths, or taken from the allocation that failed."""
    reserved: int | None = None
    """The peak of the memory that PyTorch's allocator had reserved."""
    rank: int = 0
    """The rank with the highest peak, to which these figures belong."""
    rank_0: int | None = None
    """The peak of rank 0, if several ranks were measured."""
    stretch: str | None = None
    """The phase of training in which the peak was reached."""
    needed: int | None = None
    """After running out of a virtual GPU's memory, the peak of a second launch with no limit."""
    virtual: bool = False
    """Whether it was measured on a virtual GPU."""
    garbage: int = 0
    """The part of the peak that another run might not have, because it depends on when Python collects garbage."""

    @property
    def value(self) -> int:
        """The number of bytes that is compared with a limit."""
        return self.needed or self.allocated

    @property
    def lowest(self) -> float:
        """The least that the true peak could be."""
        return (self.value - self.garbage) * (1 - self._uncertainty)

    @property
    def highest(self) -> float:
        """The most that the true peak could be."""
        if self.basis == "out_of_memory" and self.needed is None:
            return math.inf
        return self.value * (1 + self._uncertainty)

    @property
    def _uncertainty(self) -> float:
        if self.basis == "extrapolated":
            return STRAIGHTNESS
        return ACCURACY if self.virtual else 0

    def __str__(self) -> str:
        size = gigabytes(self.allocated)
        if self.needed:
            return f"out of memory, and {gigabytes(self.needed)} with no limit"
        if self.basis != "measured":
            return f"{size} by extrapolation" if self.basis == "extrapolated" else f"out of memory at {size}"
        if self.garbage > ACCURACY * self.allocated:
            size += f" (with {gigabytes(self.garbage)} of garbage that Python had yet to collect)"
        return size if self.rank_0 is None else f"{size} on rank {self.rank} ({gigabytes(self.rank_0)} on rank 0)"


def peak_of(variant: VariantRecords) -> Peak:
    """Return the variant's peak at full size: measured, extrapolated, or bounded by the allocation that failed."""
    if variant.memory.main.finished:
        return _measured(variant.memory.main, variant)
    failure, bound = variant.out_of_memory, None
    if failure and failure.allocated_bytes and failure.requested_bytes:
        _require_true_memory(variant.memory.main, variant)
        at_least = failure.allocated_bytes + failure.requested_bytes
        bound = Peak(at_least, "out_of_memory", rank=failure.rank or 0, stretch=failure.phase)
    if bound and variant.virtual_gpu:
        if not variant.unlimited.main.finished:
            return replace(bound, virtual=True)
        unlimited = _measured(variant.unlimited.main, variant)
        return replace(bound, needed=unlimited.allocated, garbage=unlimited.garbage, virtual=True)
    try:
        peak = _extrapolated(variant)
    except Inconclusive:
        if bound is None:
            raise
        return bound
    return bound if bound and bound.allocated > peak.highest else peak  # A bound above the line disproves the line.


def _require_true_memory(profile: PassRecords, variant: VariantRecords) -> None:
    if profile.job.rank_0_only and variant.ref.has_experts:
        raise Inconclusive("an MoE model's memory depends on values, which fake collectives corrupt: use scale full")


def _worst_rank(profile: PassRecords, variant: VariantRecords) -> tuple[int, list[records.MemoryRecord]]:
    """Return the rank with the highest peak, and the memory records of all ranks."""
    by_rank = profile.by_rank(records.MemoryRecord, records.MEMORY)
    _require_true_memory(profile, variant)
    if not all(memory.peaks for memory in by_rank):
        raise profile.parent.damaged(profile.folders[0] / records.MEMORY)
    return max(range(len(by_rank)), key=lambda rank: max(by_rank[rank].peaks.values())), by_rank


def _measured(profile: PassRecords, variant: VariantRecords) -> Peak:
    rank, by_rank = _worst_rank(profile, variant)
    memory, virtual = by_rank[rank], variant.virtual_gpu is not None
    phase = max(memory.peaks, key=lambda phase: memory.peaks[phase])
    rank_0 = max(by_rank[0].peaks.values()) if by_rank[1:] else None
    return Peak(memory.peaks[phase], "measured", memory.reserved, rank, rank_0, phase, None, virtual, memory.garbage)


def _extrapolated(variant: VariantRecords) -> Peak:
    """Extrapolate the peak from three reduced depths to the full one.

    Each phase of training gets a line of its own, because the phase that is highest with a few layers need not be the
    highest with all of them.
    """
    profiles, layers = [launch.main for launch in variant.shallow], variant.ref.layers
    if len(profiles) != 3 or layers is None or not all(profile.finished for profile in profiles):
        raise Inconclusive(f"no peak is known for {variant.name}, whose records are incomplete; `completes` says why")
    profiles.sort(key=depth)
    depths = [depth(profile) for profile in profiles]
    peaks = [by_rank[rank].peaks for rank, by_rank in (_worst_rank(profile, variant) for profile in profiles)]

    def through(first: int, second: int) -> dict[str, float]:
        sizes = {phase: (size, peaks[second][phase]) for phase, size in peaks[first].items() if phase in peaks[second]}
        return {phase: along_line((depths[first], depths[second]), pair, layers) for phase, pair in sizes.items()}

    by_phase = through(1, 2)
    phase = max(by_phase, key=lambda phase: by_phase[phase])
    if abs(max(through(0, 1).values()) - by_phase[phase]) > STRAIGHTNESS * by_phase[phase]:
        points = listing(f"{gigabytes(max(peaks[index].values()))} at {depths[index]}" for index in range(3))
        raise Inconclusive(f"the peaks of {variant.name} are not on a line: {points} layers")
    return Peak(round(by_phase[phase]), "extrapolated", stretch=phase)


def along_line(depths: tuple[int, int], sizes: tuple[int, int], layers: int) -> float:
    """Return the size at `layers` on the straight line through the sizes at two depths."""
    return sizes[1] + (sizes[1] - sizes[0]) * (layers - depths[1]) / (depths[1] - depths[0])


def uncounted_bytes(variant: VariantRecords) -> int:
    """Return how much more of a real GPU the variant might need than was measured or set aside."""
    return _NCCL_MARGIN_BYTES if variant.virtual_gpu and variant.memory.job.ranks > 1 else 0


def judge_peak(peak: Peak, reference_peak: Callable[[], Peak], reference: str, invariant: Invariant) -> CheckResult:
    """Compare a peak, measured or reported, with the invariant's `max` and `max_ratio`, and return the worse result.

    `reference_peak` is called only for a ratio, and may raise `Inconclusive`, which leaves `max` to decide a violation.
    """

    def against_reference(ratio: float) -> CheckResult:
        other = reference_peak()
        summary = f"{peak}: {peak.value / other.value:.3f} times {reference}, {other} (limit {ratio:g})"
        result = _against_range(peak, ratio * other.lowest, ratio * other.highest)
        return CheckResult(result, summary, peak.value, ratio * other.value, "case", code="over_max_ratio")

    results = []
    if (ceiling := invariant.max) is not None:
        result, summary = _against_range(peak, ceiling, ceiling), f"{peak} (ceiling {gigabytes(ceiling)})"
        results.append(CheckResult(result, summary, peak.value, ceiling, "case", code="over_max"))
    if invariant.max_ratio is not None:
        results.append(attempt(against_reference, invariant.max_ratio))
    worst_first = ("violated", "inconclusive", "held")
    return min(results, key=lambda result: (worst_first.index(result.result), result.limit or 0))


def _against_range(peak: Peak, lowest_limit: float, highest_limit: float) -> Result:
    """Return the result for a peak and a limit that are both uncertain. It is inconclusive if their ranges overlap."""
    if peak.lowest > highest_limit:
        return "violated"
    return "held" if peak.highest <= lowest_limit else "inconclusive"
