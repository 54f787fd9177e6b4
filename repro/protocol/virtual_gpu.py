"""What the host and the worker both know of the virtual GPU: the GPUs that it imitates, and the tools that build it.

A new GPU is a row of `GPUS` and a `GpuName`. The host looks for the tools before a run, and the worker before a
build.
"""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from typing import Literal

GpuName = Literal["H100", "H200", "A100-80GB", "A100-40GB", "L40S"]
DEFAULT_GPU: GpuName = "H100"

SET_ASIDE_BYTES = 1000 << 20
"""The memory that a virtual GPU reserves for the driver, the CUDA context and NCCL, none of which it can count."""


@dataclass(frozen=True)
class GpuSpec:
    """The properties that a GPU reports to CUDA."""

    device_name: str
    memory_mib: int
    """The total that nvidia-smi shows."""
    capability: int
    """The compute capability, times ten."""
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_kib: int
    """The shared memory of one multiprocessor."""
    l2_cache_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int

    @property
    def memory_bytes(self) -> int:
        """The total memory in bytes."""
        return self.memory_mib << 20


GPUS: dict[GpuName, GpuSpec] = {
    "H100": GpuSpec("NVIDIA H100 80GB HBM3", 81559, 90, 132, 2048, 228, 50, 1980, 2619, 5120),
    "H200": GpuSpec("NVIDIA H200", 143771, 90, 132, 2048, 228, 60, 1980, 3201, 6144),
    "A100-80GB": GpuSpec("NVIDIA A100-SXM4-80GB", 81920, 80, 108, 2048, 164, 40, 1410, 1593, 5120),
    "A100-40GB": GpuSpec("NVIDIA A100-SXM4-40GB", 40960, 80, 108, 2048, 164, 40, 1410, 1215, 5120),
    "L40S": GpuSpec("NVIDIA L40S", 46068, 89, 142, 1536, 100, 96, 2520, 9001, 384),
}


def gpu_named(text: str) -> GpuName:
    """Return the name in `GPUS` that the text spells, in any case and with spaces for hyphens."""
    for name in GPUS:
        if name == "-".join(text.upper().split()):
            return name
    raise ValueError(f"unknown GPU '{text}'; the virtual GPUs are {', '.join(GPUS)}")


@dataclass(frozen=True)
class VirtualGpu:
    """The virtual GPU of one job."""

    name: GpuName
    memory_bytes: int
    unlimited: bool = False
    """If true, no allocation fails, although the GPU still reports `memory_bytes` as its size."""
    computing_devices: int = 0
    """If not 0, every rank runs and sees this many GPUs, whose values the CPU computes. Otherwise none is computed."""


CACHE_VARIABLE = "REPRO_VIRTUAL_GPU_CACHE"
"""Names the folder in which the worker keeps what it builds. Without it, each launch builds its own."""

_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install build-essential",
    "dnf": "sudo dnf install gcc gcc-c++ binutils",
    "zypper": "sudo zypper install gcc gcc-c++ binutils",
    "pacman": "sudo pacman -S base-devel",
}


def c_compiler() -> str | None:
    """Return the C compiler that Triton would choose too."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def missing_toolchain() -> str | None:
    """Return why this machine cannot build the virtual GPU and the command that fixes that, or None if it can."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the virtual GPU needs Linux on x86-64, which the CUDA builds of torch are for; use `runtime: docker`"
    if c_compiler() is None and os.environ.get("CC"):
        return f"the virtual GPU needs a C compiler, and CC names {os.environ['CC']}, which is not one; run `unset CC`"
    if c_compiler() and shutil.which("nm"):
        return None
    missing = "the program nm" if c_compiler() else "a C compiler"
    manager = next(filter(shutil.which, _INSTALL_COMMANDS), "apt-get")
    return f"the virtual GPU needs {missing}, and none was found; run `{_INSTALL_COMMANDS[manager]}`"
