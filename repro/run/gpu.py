"""The GPU that a run's memory is judged against: the one that the case states, or the one of `--gpu`."""

from dataclasses import dataclass

from repro.case.schema import Case
from repro.protocol.virtual_gpu import DEFAULT_GPU, GPUS, GpuName, VirtualGpu
from repro.utils.text import gigabytes

_SAME_SIZE = 0.01
"""torch and nvidia-smi give sizes for one GPU that differ by up to this share."""


@dataclass(frozen=True)
class TargetGpu:
    name: GpuName
    memory_bytes: int
    is_stated: bool
    """The case or the command line names a GPU or its size. Otherwise this is the default."""
    departure: str | None = None
    """How it differs from the reporter's GPU."""

    @classmethod
    def of(cls, case: Case, asked: GpuName | None) -> "TargetGpu":
        name = case.gpu or DEFAULT_GPU
        reporters = cls(name, int(case.gpu_memory or GPUS[name].memory_bytes), bool(case.gpu or case.gpu_memory))
        if asked is None:
            return reporters
        size = GPUS[asked].memory_bytes
        if case.bug and reporters.is_stated and abs(size / reporters.memory_bytes - 1) > _SAME_SIZE:
            departure = f"the report's GPU has {gigabytes(reporters.memory_bytes)} and the {asked} {gigabytes(size)}"
            return cls(asked, size, True, departure)
        return cls(asked, size, True)

    @property
    def as_virtual(self) -> VirtualGpu:
        return VirtualGpu(self.name, self.memory_bytes)
