"""Turns on torch's flight recorder and NCCL's log, and dumps the recorder when the launch stalls.

A rank that waits for NCCL is inside C code, where no Python signal handler runs. So a thread watches for the file with
which the host asks for the rank's stack. The launcher imports this module before torch may be imported.
"""

import linecache
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from repro.protocol import records
from repro.protocol.flight_record import DUMP_MARKER, DUMP_PREFIX, FLIGHT_RECORD, FlightRecord, line_outside_torch
from repro.protocol.io import write_json

_KEPT_COLLECTIVES = "2000"
"""The size of the recorder's ring, which is also the default of the releases that turn it on themselves."""
_POLL_SECONDS = 0.2
_RENAMED_IN = (2, 9)
"""Every build from this release on knows the names that begin with `TORCH_FR`, and warns of the older ones."""


def recorder_variables(rank_folder: Path, needs_log: bool) -> dict[str, str]:
    """Return the variables that turn both on. The user's own settings stay, but for NCCL's if `needs_log` is set."""
    settings = {
        ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"): _KEPT_COLLECTIVES,
        ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"): str(rank_folder / DUMP_PREFIX),
    }
    is_renamed = _torch_release() >= _RENAMED_IN
    variables: dict[str, str] = {}
    for names, value in settings.items():
        if os.environ.keys().isdisjoint(names):
            variables |= dict.fromkeys(names[:1] if is_renamed else names, value)
    log = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "NCCL_DEBUG_FILE": str(rank_folder / records.NCCL_LOG),
    }
    # The ranks of one node choose the same network, so one log is enough.
    writes_log = os.environ["LOCAL_RANK"] == "0" and (needs_log or os.environ.keys().isdisjoint(log))
    return variables | log if writes_log else variables


def _torch_release() -> tuple[int, ...]:
    """Return torch's major and minor version without importing it. A torch that is missing is reported elsewhere."""
    with suppress(PackageNotFoundError):
        return tuple(map(int, version("torch").split(".")[:2]))
    return ()


def dump_when_asked(rank_folder: Path) -> None:
    """Start the thread that writes this process's flight record."""
    threading.Thread(target=_wait_and_dump, args=(rank_folder,), daemon=True).start()


def _wait_and_dump(rank_folder: Path) -> None:
    """Wait until the host asks, or until torch writes a dump itself, as it does before its watchdog aborts a rank."""
    signs = [rank_folder / records.STACK_ASKED, rank_folder / f"{DUMP_PREFIX}{os.environ['RANK']}"]
    while not any(map(os.path.exists, signs)):
        time.sleep(_POLL_SECONDS)
    marker = rank_folder / DUMP_MARKER.format(os.getpid())
    marker.touch()
    try:
        _write_records(rank_folder)
    finally:
        marker.unlink()


def _write_records(rank_folder: Path) -> None:
    """Write the flight record twice: first without the lines that began the collectives, and then with them.

    To look those lines up, torch imports Inductor. That can take longer than the host waits.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        return
    rank, names = dist.get_rank(), dist.distributed_c10d._world.pg_names
    groups = {name: dist.get_process_group_ranks(group) for group, name in names.items()}
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frames = [(frame.f_code.co_filename, line) for frame, line in stack]
    line, source = line_outside_torch(frames), linecache.getline(*frames[0]).strip()
    dump_path = rank_folder / f"{DUMP_PREFIX}{rank}"
    is_written_by_torch = dump_path.exists()
    for with_lines in (False, True):
        if (dump := _dump(with_lines)) is None:
            return
        record = replace(FlightRecord.from_dump(rank, pickle.loads(dump)), groups=groups, line=line, source=source)
        write_json(rank_folder / FLIGHT_RECORD.format(rank), record, indent=None)
        if not is_written_by_torch:
            dump_path.write_bytes(dump)


def _dump(with_lines: bool) -> bytes | None:
    """Return the dump of NCCL's recorder or else of gloo's, which old releases lack, or None if both are empty."""
    import torch

    functions = (getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_nccl_trace", "_dump_fr_trace"))
    dumps = (function(includeStackTraces=with_lines) for function in functions if function)
    return next((dump for dump in dumps if pickle.loads(dump).get("entries")), None)
