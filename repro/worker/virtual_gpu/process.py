"""Starts a rank on the virtual GPU, and watches it from its parent. Neither part imports torch."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.virtual_gpu import GPUS, SET_ASIDE_BYTES, VirtualGpu
from repro.worker.virtual_gpu.build import LIBRARY, ensure_stand_in
from repro.worker.virtual_gpu.host_memory import available_bytes, resident_bytes

_POLL_SECONDS = 0.05
_LARGEST_SHARE = 0.8
"""A rank is stopped once it holds this share of the host memory that it could have."""


def rank_variables(gpu: VirtualGpu, rank_folder: Path) -> dict[str, str]:
    """Return the environment variables that put a new process on the virtual GPU."""
    folder, spec = ensure_stand_in(), GPUS[gpu.name]
    settings = asdict(spec) | {
        "name": f"{spec.device_name} (virtual)",
        "total_bytes": gpu.memory_bytes,
        "usable_bytes": max(0, gpu.memory_bytes - SET_ASIDE_BYTES),
        "unlimited": int(gpu.unlimited),
        "stop_file": rank_folder / records.VIRTUAL_GPU_STOP,
    }
    # The loader splits LD_PRELOAD at spaces, which the path of the cache may have, so it is given the name alone.
    prepended = {"LD_PRELOAD": LIBRARY, "LD_LIBRARY_PATH": str(folder), "LIBRARY_PATH": str(folder)}
    return {
        **{f"REPRO_VIRTUAL_GPU_{name.upper()}": str(value) for name, value in settings.items()},
        **{name: ":".join(filter(None, [value, os.environ.get(name)])) for name, value in prepended.items()},
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_CACHE_DISABLE": "1",  # NVRTC would reach its cache through the driver's private interface.
        # What the compilers learn by timing kernels here must not reach a cache that a real GPU uses.
        "TRITON_CACHE_DIR": str(Path(tempfile.gettempdir(), "triton")),
        "TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), "inductor")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Each of a pool's processes would import torch again.
        # nvFuser would hold the interpreter's lock while its threads wait for it in our observer of operators.
        "NVFUSER_DISABLE": ",".join(filter(None, [os.environ.get("NVFUSER_DISABLE"), "parallel_compile"])),
    }


def wait_for_rank(pid: int, rank_folder: Path) -> int:
    """Return the rank's wait status. If we or the stand-in stopped it, write the reason as its outcome."""
    while (waited := os.waitpid(pid, os.WNOHANG))[0] == 0:
        resident = resident_bytes(pid)
        if resident > _LARGEST_SHARE * (room := resident + available_bytes()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            error = (
                f"MemoryError: it was stopped when it held {resident / 1e9:.2f} GB "
                f"of the {room / 1e9:.2f} GB of host memory that it could have"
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
