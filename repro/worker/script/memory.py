"""Measures the peak of a script's GPU memory, and lets a script be rank 0 of a job whose other ranks do not exist."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import write_json
from repro.worker.operators import observing
from repro.worker.virtual_gpu.process import stop_rank
from repro.worker.virtual_gpu.values import SmallValues

_until_exit = ExitStack()


def record_peak_at_exit(rank_folder: Path) -> None:
    """Write the highest peak of this process when it ends, even if the script resets torch's own count on the way."""
    peaks, reset = [(0, 0)], getattr(torch._C, "_cuda_resetPeakMemoryStats", None)

    def note_peak() -> None:
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))

    def note_and_reset(device: int) -> None:
        note_peak()
        if reset:
            reset(device)

    def write_record() -> None:
        if torch.cuda.is_initialized():
            note_peak()
            allocated, reserved = map(max, zip(*peaks, strict=True))
            write_json(rank_folder / "main" / records.MEMORY, records.MemoryRecord({"the script": allocated}, reserved))

    torch._C._cuda_resetPeakMemoryStats = note_and_reset
    atexit.register(write_record)


def stand_in_for_rank_0() -> None:
    """Let the script join its process group alone, on a virtual GPU that computes only small integers."""

    def meet_nobody(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[tuple[Any, int, int]]:
        if rank > 0:
            stop_rank("the memory of a script that spawns its own ranks cannot be measured on the virtual GPU")
        yield dist.HashStore(), 0, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])

    dist.distributed_c10d.rendezvous = meet_nobody
    _until_exit.enter_context(observing(SmallValues()))
