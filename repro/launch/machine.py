"""What this machine offers, found without importing torch."""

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
"""Earlier GPUs have no bfloat16."""


@dataclass(frozen=True)
class Machine:
    gpus: int
    memory_bytes: int
    gpu_bytes: int = 0
    """What is free on the first GPU."""
    gpu_ids: tuple[str, ...] = ()
    spare_bytes: int = 0
    """The memory that is free now, or a container's limit if that is less."""


def this_machine() -> Machine:
    gpus, memory = _usable_gpus(), psutil.virtual_memory()
    spare = min([memory.available, *_container_limits()])
    return Machine(len(gpus), memory.total, next(iter(gpus.values()), 0), tuple(gpus), spare)


def _container_limits() -> Iterator[int]:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            yield int(Path("/sys/fs/cgroup", name).read_text())


def _usable_gpus() -> dict[str, int]:
    """The free bytes of each GPU that CUDA would show, by UUID and in its order."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,compute_cap", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    cards = re.findall(r"^(\d+), (\S+), (\d+), ([\d.]+)$", listing, re.MULTILINE)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        named = [
            next((card for card in cards if name == card[0] or (name[:4] == "GPU-" and card[1].startswith(name))), None)
            for name in visible.split(",")
        ]
        cards = list(takewhile(bool, named))  # CUDA reads the list up to the first entry that names no device.
    return {uuid: int(free) * 2**20 for _, uuid, free, capability in cards if float(capability) >= _OLDEST_CAPABILITY}


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started; 0 where it does not say."""
    return _kills("/proc/vmstat")


def container_oom_kills() -> int:
    """Likewise for the control group at the root of our view: in a container, the container's."""
    return _kills("/sys/fs/cgroup/memory.events") + _kills("/sys/fs/cgroup/memory/memory.oom_control")


def _kills(path: str) -> int:
    try:
        counters = dict(line.split() for line in Path(path).read_text().splitlines())
    except OSError:
        return 0
    return int(counters.get("oom_kill", 0))
