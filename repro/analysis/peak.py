"""A variant's peak of device memory: measured, extrapolated from three depths, or bounded by running out.

What a result from the virtual GPU leaves out, and how near a limit it can still decide.
"""

from dataclasses import dataclass, replace
from typing import Literal

from repro.protocol import records
from repro.protocol.virtual_gpu import VirtualGpu
from repro.results.finding import CheckResult, Inconclusive
from repro.results.reader import PassRecords
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import gigabytes, listing

STRAIGHTNESS = 0.02
"""How far apart, at full depth, the lines through the shallower and the deeper two points may be."""


@dataclass(frozen=True)
class Peak:
    allocated: int
    basis: Literal["measured", "extrapolated", "out_of_memory"] = "measured"
    """Out of memory, `allocated` is only the least that was needed."""
    reserved: int | None = None
    rank: int = 0
    """The worst rank, whose figures these are."""
    rank_0: int | None = None
    """Rank 0's figure, where there were other ranks."""
    stretch: str | None = None
    """When in training it was reached."""
    needed: int | None = None
    """Out of memory: the peak with no limit, where a virtual GPU has measured that."""
    virtual: bool = False
    """It was measured on a virtual GPU."""
    garbage: int = 0
    """The part of it that another run might not have, since it depends on when Python collects garbage."""

    @property
    def figure(self) -> int:
        """What is compared with a limit."""
        return self.needed or self.allocated

    @property
    def lowest(self) -> float:
        return (self.figure - self.garbage) * (1 - self._uncertainty)

    @property
    def highest(self) -> float:
        if self.basis == "out_of_memory" and self.needed is None:
            return float("inf")
        return self.figure * (1 + self._uncertainty)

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


def peak_of(subject: VariantRecords) -> Peak:
    full = subject.memory.passes["main"]
    if full.finished:
        return _measured(full, subject)
    oom = subject.out_of_memory
    bound = None
    if oom and oom.allocated_bytes and oom.requested_bytes:
        _require_true_memory(full, subject)
        bound = Peak(oom.allocated_bytes + oom.requested_bytes, "out_of_memory", rank=oom.rank or 0, stretch=oom.phase)
    if bound and subject.virtual_gpu:
        if not subject.unlimited.passes["main"].finished:
            return replace(bound, virtual=True)
        unlimited = _measured(subject.unlimited.passes["main"], subject)
        return replace(bound, needed=unlimited.allocated, garbage=unlimited.garbage, virtual=True)
    try:
        peak = _extrapolated(subject)
    except Inconclusive:
        if bound is None:
            raise
        return bound
    return bound if bound and bound.allocated > peak.highest else peak  # The line has been proved wrong.


def _require_true_memory(trained: PassRecords, subject: VariantRecords) -> None:
    if trained.job.rank_0_only and subject.unit.has_experts:
        raise Inconclusive("the memory of experts depends on values, which fake collectives spoil: use scale full")


def _worst_rank(trained: PassRecords, subject: VariantRecords) -> tuple[int, list[records.MemoryRecord]]:
    ranks = trained.by_rank(records.MemoryRecord, records.MEMORY)
    _require_true_memory(trained, subject)
    if not all(each.peaks for each in ranks):
        raise trained.launched.damaged(trained.folders[0] / records.MEMORY)
    return max(range(len(ranks)), key=lambda rank: max(ranks[rank].peaks.values())), ranks


def _measured(trained: PassRecords, subject: VariantRecords) -> Peak:
    rank, ranks = _worst_rank(trained, subject)
    stretch, allocated = max(ranks[rank].peaks.items(), key=lambda item: item[1])
    rank_0 = max(ranks[0].peaks.values()) if ranks[1:] else None
    memory, virtual = ranks[rank], subject.virtual_gpu is not None
    return Peak(allocated, "measured", memory.reserved, rank, rank_0, stretch, virtual=virtual, garbage=memory.garbage)


def _extrapolated(subject: VariantRecords) -> Peak:
    """Each stretch of training has a line of its own: the highest at a few layers need not be so at all of them."""
    passes = [each.passes["main"] for each in subject.shallow]
    if len(passes) != 3 or subject.unit.layers is None or not all(each.finished for each in passes):
        raise Inconclusive(f"{subject.name} did not finish")
    passes.sort(key=depth)
    depths, layers = [depth(each) for each in passes], subject.unit.layers
    peaks = [ranks[rank].peaks for rank, ranks in (_worst_rank(each, subject) for each in passes)]

    def through(first: int, second: int) -> dict[str, float]:
        stretches = [name for name in peaks[first] if name in peaks[second]]
        sizes = {name: (peaks[first][name], peaks[second][name]) for name in stretches}
        return {name: along_line((depths[first], depths[second]), pair, layers) for name, pair in sizes.items()}

    stretch, allocated = max(through(1, 2).items(), key=lambda item: item[1])
    if abs(max(through(0, 1).values()) - allocated) > STRAIGHTNESS * allocated:
        points = listing(f"{gigabytes(max(each.values()))} at {n}" for each, n in zip(peaks, depths, strict=True))
        raise Inconclusive(f"the peaks of {subject.name} are not on a line: {points} layers")
    return Peak(round(allocated), "extrapolated", stretch=stretch)


def along_line(depths: tuple[int, int], sizes: tuple[int, int], layers: int) -> float:
    return sizes[1] + (sizes[1] - sizes[0]) * (layers - depths[1]) / (depths[1] - depths[0])


ACCURACY = 0.005
"""The share by which a virtual GPU's allocated memory may differ from a real one's. docs/virtual-gpu.md has figures."""

_NCCL_MARGIN_BYTES = 3 * 10**9
"""What NCCL's buffers may take of a real GPU, beyond all that a virtual GPU sets aside."""


def uncounted_bytes(subject: VariantRecords) -> int:
    """Return how much more of a real GPU the variant might need than was measured or set aside."""
    return _NCCL_MARGIN_BYTES if subject.virtual_gpu and subject.memory.job.ranks > 1 else 0


def labelled_as_virtual(answer: CheckResult, gpu: VirtualGpu) -> CheckResult:
    not_counted = "NCCL's buffers, the CUDA context and cuDNN's workspaces are not counted"
    return replace(answer, summary=f"{answer.summary} [virtual {gpu.name}: {not_counted}]")
