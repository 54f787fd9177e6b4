"""The scales at which a case can run. A new one is a row of `SCALES`."""

from dataclasses import dataclass
from typing import Literal

from repro.registry.checks import CheckSpec, Need


@dataclass(frozen=True)
class ScaleSpec:
    """Where a scale runs its launches, and what their results can show."""

    name: str
    real_gpus: Literal["none", "one", "one for each rank"]
    has_virtual_gpu: bool = False
    """Launches that measure memory run as rank 0 on a virtual GPU, at full size."""
    cannot_record: tuple[Need, ...] = ()
    """A check that needs any of these is inconclusive at this scale."""
    values_as_at: str | None = None
    """Another scale whose value launches are the same as this one's, so that both show the same bugs in values."""

    def can_decide(self, check: CheckSpec) -> bool:
        """Return whether this scale records everything that the check needs."""
        return set(check.needs).isdisjoint(self.cannot_record)

    @property
    def values_on_cpu(self) -> bool:
        """Whether value launches run a downscaled model on CPU ranks."""
        return self.real_gpus == "none"

    @property
    def measures_gpu_memory(self) -> bool:
        """Whether memory is measured on a GPU, real or virtual."""
        return self.has_virtual_gpu or self.real_gpus != "none"

    @property
    def shares_one_gpu(self) -> bool:
        """Whether all ranks share one GPU. The model is then downscaled to fit, and memory may be extrapolated."""
        return self.real_gpus == "one"

    @property
    def is_as_reported(self) -> bool:
        """Whether the run has the reporter's ranks and GPUs, with no stand-in for either."""
        return self.real_gpus == "one for each rank"

    @property
    def measures_rank_0_only(self) -> bool:
        """Whether one process stands in for rank 0 when memory and time are measured."""
        return self.has_virtual_gpu or self.shares_one_gpu


# Without fusion, Thunder peaks at twice eager on the CPU, so a small model there says nothing of memory or time.
CPU_SCALE = ScaleSpec("cpu", "none", cannot_record=("gpu_memory", "gpu_time"))
VIRTUAL_GPU_SCALE = ScaleSpec("virtual-gpu", "none", True, cannot_record=("gpu_time",), values_as_at=CPU_SCALE.name)
ONE_GPU_SCALE = ScaleSpec("one-gpu", "one")
FULL_SCALE = ScaleSpec("full", "one for each rank")

_ROWS = [
    CPU_SCALE,
    VIRTUAL_GPU_SCALE,
    ONE_GPU_SCALE,
    FULL_SCALE,
]

SCALES = {scale.name: scale for scale in _ROWS}
"""The scales by name, from the smallest to the largest."""
