"""Reads how much host memory a process holds, and how much more it could get."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", r"^anon (\d+)"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", r"^total_rss (\d+)"),
}
"""For cgroup v2 and v1: the mount point, the file of the limit, and the line of memory.stat that cannot be evicted."""


def resident_bytes(pid: int) -> int:
    """Return the process's resident memory, without the pages of mapped files, which the kernel can take back."""
    _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def available_bytes() -> int:
    """Return what the machine has free, or the room under the tightest limit of our control groups if that is less."""
    machine = _number(r"^MemAvailable: +(\d+) kB", Path("/proc/meminfo")) * 1024
    return max(0, min([machine, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_line = _CGROUP_FILES[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = Path(mount + str(group))
            with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                yield int((folder / limit_file).read_text()) - _number(usage_line, folder / "memory.stat")


def _number(pattern: str, path: Path) -> int:
    match = re.search(pattern, path.read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} has no line like {pattern}")
    return int(match[1])
