"""Starts a rank on the virtual GPU, and watches its host memory from its parent. Neither part imports torch."""

import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.virtual_gpu import GPUS, SET_ASIDE_BYTES, VirtualGpu
from repro.worker.virtual_gpu.build import LIBRARY, ensure_stand_in

_POLL_SECONDS = 0.05
_LARGEST_FRACTION = 0.8
"""A rank is stopped once it holds this fraction of the host memory that it could have."""
_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", r"^anon (\d+)"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", r"^total_rss (\d+)"),
}
"""For cgroup v2 and v1: the mount point, the file of the limit, and the line of memory.stat that cannot be evicted."""


def rank_variables(gpu: VirtualGpu, rank_folder: Path) -> dict[str, str]:
    """Return the environment variables that put a new process on the virtual GPU."""
    folder, spec = ensure_stand_in(), GPUS[gpu.name]
    settings = asdict(spec) | {
        "name": f"{spec.device_name} (virtual)",
        "total_bytes": gpu.memory_bytes,
        "usable_bytes": max(0, gpu.memory_bytes - SET_ASIDE_BYTES),
        "unlimited": int(gpu.unlimited),
        "computing_devices": gpu.computing_devices,
        "stop_file": rank_folder / records.VIRTUAL_GPU_STOP,
    }
    # The loader splits LD_PRELOAD at spaces, which the path of the cache may have, so it is given the name alone.
    prepended = {"LD_PRELOAD": LIBRARY, "LD_LIBRARY_PATH": str(folder), "LIBRARY_PATH": str(folder)}
    return {
        **{f"REPRO_VIRTUAL_GPU_{name.upper()}": str(value) for name, value in settings.items()},
        **{name: ":".join(filter(None, [value, os.environ.get(name)])) for name, value in prepended.items()},
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpu.computing_devices or 1))),
        "CUDA_CACHE_DISABLE": "1",  # NVRTC would reach its cache through the driver's private interface.
        # What the compilers learn by timing kernels here must not reach a cache that a real GPU uses.
        "TRITON_CACHE_DIR": str(Path(tempfile.gettempdir(), "triton")),
        "TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), "inductor")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Each of a pool's processes would import torch again.
        # nvFuser would hold the interpreter's lock while its threads wait for it in our observer of operators.
        "NVFUSER_DISABLE": ",".join(filter(None, [os.environ.get("NVFUSER_DISABLE"), "parallel_compile"])),
    }


def stop_rank(reason: str) -> NoReturn:
    """End this process for a reason that its parent records. The code under test might catch an exception."""
    Path(os.environ["REPRO_VIRTUAL_GPU_STOP_FILE"]).write_text(reason, encoding="utf-8")
    signal.raise_signal(records.STACK_SIGNAL)
    os._exit(1)


def wait_for_rank(pid: int, rank_folder: Path) -> int:
    """Wait for the rank and return its wait status. If we or the stand-in stopped it, record the reason."""
    while (waited := os.waitpid(pid, os.WNOHANG))[0] == 0:
        resident = _resident_bytes(pid)
        if resident > _LARGEST_FRACTION * (obtainable := resident + _available_bytes()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            error = (
                f"MemoryError: it was stopped when it held {resident / 1e9:.2f} GB "
                f"of the {obtainable / 1e9:.2f} GB of host memory that it could have"
            )
            write_json(rank_folder / records.OUTCOME, records.Outcome(time.time(), error))
            return os.waitpid(pid, 0)[1]
        time.sleep(_POLL_SECONDS)
    stop_file = rank_folder / records.VIRTUAL_GPU_STOP
    if stop_file.exists():
        stack = (rank_folder / records.STACK).read_text(encoding="utf-8", errors="replace")
        reason = stop_file.read_text(encoding="utf-8", errors="replace")
        write_json(rank_folder / records.OUTCOME, records.Outcome(time.time(), reason, stack, unsupported=True))
    return waited[1]


def _resident_bytes(pid: int) -> int:
    """Return the process's resident memory, without the pages of mapped files, which the kernel can take back."""
    _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _available_bytes() -> int:
    """Return the machine's available memory, or what our tightest cgroup limit leaves if that is less."""
    machine = _number_in_file(r"^MemAvailable: +(\d+) kB", Path("/proc/meminfo")) * 1024
    return max(0, min([machine, *_free_in_cgroups()]))


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes that are left under the limit of each cgroup that this process is in."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_line = _CGROUP_FILES[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = Path(mount + str(group))
            with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                yield int((folder / limit_file).read_text()) - _number_in_file(usage_line, folder / "memory.stat")


def _number_in_file(pattern: str, path: Path) -> int:
    match = re.search(pattern, path.read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} has no line like {pattern}")
    return int(match[1])
