"""What this machine offers, found without importing torch."""

import os
import subprocess
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Machine:
    gpus: int
    memory_bytes: int


def this_machine() -> Machine:
    return Machine(_count_gpus(), psutil.virtual_memory().total)


def _count_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return gpus
    # CUDA reads the list up to the first entry that names no device.
    valid = takewhile(
        lambda each: int(each) < gpus if each.isdigit() else each[:4] in ("GPU-", "MIG-"), visible.split(",")
    )
    return min(gpus, len(list(valid)))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started; 0 where it does not say."""
    try:
        counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    except OSError:
        return 0
    return int(counters.get("oom_kill", 0))
