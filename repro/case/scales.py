"""The scales at which a case can run. Other modules ask a scale's row what it does, and never compare its name."""

from dataclasses import dataclass
from typing import Literal

Scale = Literal["cpu", "virtual-gpu", "one-gpu", "full"]


@dataclass(frozen=True)
class ScaleSpec:
    """Where a scale runs its launches, and what their results can show."""

    name: Scale
    real_gpus: Literal["none", "one", "one for each rank"]
    has_virtual_gpu: bool = False
    """Launches that measure run as rank 0 on a virtual GPU, at full size."""
    undecidable_checks: tuple[str, ...] = ()
    values_as_at: Scale | None = None
    """Its value launches are those of that scale, so they show what that scale is known to show."""

    @property
    def values_on_cpu(self) -> bool:
        """Value launches run a shrunken model on CPU ranks."""
        return self.real_gpus == "none"

    @property
    def measures_gpu_memory(self) -> bool:
        return self.has_virtual_gpu or self.real_gpus != "none"

    @property
    def shares_one_gpu(self) -> bool:
        """Value launches shrink the model until all ranks fit, and measurements may be extrapolated."""
        return self.real_gpus == "one"

    @property
    def is_as_reported(self) -> bool:
        """Nothing stands in for the reporter's ranks and GPUs."""
        return self.real_gpus == "one for each rank"

    @property
    def measures_rank_0_only(self) -> bool:
        return self.has_virtual_gpu or self.shares_one_gpu


# Without fusion, Thunder peaks at twice eager on the CPU, so a shrunken model there says nothing of memory or time.
CPU_SCALE = ScaleSpec("cpu", "none", undecidable_checks=("peak_memory", "step_time"))
VIRTUAL_GPU_SCALE = ScaleSpec(
    "virtual-gpu", "none", has_virtual_gpu=True, undecidable_checks=("step_time",), values_as_at="cpu"
)
ONE_GPU_SCALE = ScaleSpec("one-gpu", "one")
FULL_SCALE = ScaleSpec("full", "one for each rank")

SCALES: dict[Scale, ScaleSpec] = {
    scale.name: scale for scale in (CPU_SCALE, VIRTUAL_GPU_SCALE, ONE_GPU_SCALE, FULL_SCALE)
}
"""From the smallest to the largest."""
