"""Finds this machine's GPUs, memory and out-of-memory kills, without importing torch."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

_OLDEST_CAPABILITY = 8.0
"""The lowest compute capability that is used, since earlier GPUs have no bfloat16."""


@dataclass(frozen=True)
class Machine:
    """The GPUs and the memory of one machine."""

    gpus: int
    memory_bytes: int
    """The total size of its main memory."""
    gpu_bytes: int = 0
    """The free memory of its first GPU."""
    gpu_ids: tuple[str, ...] = ()
    """The names of its GPUs, as `CUDA_VISIBLE_DEVICES` takes them."""
    spare_bytes: int = 0
    """The main memory that is available now, or the limit of the container that we run in if that is less."""


def this_machine() -> Machine:
    """Return what this machine offers at the moment."""
    gpus, memory = _usable_gpus(), psutil.virtual_memory()
    spare = min([memory.available, *_container_limits()])
    return Machine(len(gpus), memory.total, next(iter(gpus.values()), 0), tuple(gpus), spare)


def _container_limits() -> Iterator[int]:
    """Yield the memory limit of our control group, if it has one, from the files of cgroup v2 and v1."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            yield int(Path("/sys/fs/cgroup", name).read_text())


def _usable_gpus() -> dict[str, int]:
    """Return the free bytes of each usable GPU that CUDA would show, by UUID and in CUDA's order."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,compute_cap", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    gpus = re.findall(r"^(\d+), (\S+), (\d+), ([\d.]+)$", listing, re.MULTILINE)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA reads the list up to the first entry that names no device.
        gpus = list(takewhile(bool, [_find_gpu(name, gpus) for name in visible.split(",")]))
    return {uuid: int(free) * 2**20 for _, uuid, free, capability in gpus if float(capability) >= _OLDEST_CAPABILITY}


def _find_gpu(name: str, gpus: list[tuple[str, ...]]) -> tuple[str, ...] | None:
    """Return the row of nvidia-smi's listing that has `name` as its index or as the start of its UUID."""
    return next((gpu for gpu in gpus if name == gpu[0] or (name.startswith("GPU-") and gpu[1].startswith(name))), None)


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory since it booted, or 0 if it does not say."""
    return _read_oom_kills("/proc/vmstat")


def container_oom_kills() -> int:
    """Return the out-of-memory kills of the root control group that we can see, which in a container is its own."""
    return sum(_read_oom_kills(f"/sys/fs/cgroup/{name}") for name in ("memory.events", "memory/memory.oom_control"))


def _read_oom_kills(path: str) -> int:
    with suppress(OSError):
        return int(dict(line.split() for line in Path(path).read_text().splitlines()).get("oom_kill", 0))
    return 0
