"""Ends a script whose ranks are all waiting for each other.

A thread in each rank looks at the main thread once a second. While that stands idle at one place in a collective, the
thread keeps a file fresh that says so. Rank 0 declares a deadlock when the files of all ranks are fresh. One rank
that is slow, or asleep in its own code, has no such file, so the others may wait for it as long as they need.
"""

import atexit
import json
import linecache
import os
import re
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import write_json
from repro.worker.script.collectives import CollectiveLog, main_frame, script_line

_WAITING_SECONDS = 15
_FRESH_SECONDS = 3
_IDLE_SHARE = 0.2
"""A process that uses less than this share of a core is idle. gloo's own threads use a little all the time."""
_SHORT_TIMEOUT_SECONDS = 120
"""A script that sets a timeout up to this long may mean to catch its error, so it is left to run into it."""
_WAITS_FOR_WORK = re.compile(r"/torch/(distributed|autograd|nn/parallel|_ops\.py)|/repro/worker/")
"""Matches the files in which a rank waits for a collective that it has begun."""


def watch_collectives(rank_folder: Path) -> None:
    """Log this process's collectives, and watch it and any process that it forks for a deadlock."""
    if dist.is_available():
        watcher = _DeadlockWatcher(rank_folder, CollectiveLog(rank_folder))
        watcher.start()
        os.register_at_fork(after_in_child=watcher.start_unless_helper)
        atexit.register(watcher.stop)


class _DeadlockWatcher:
    """The thread that watches one process."""

    def __init__(self, rank_folder: Path, log: CollectiveLog) -> None:
        self._rank_folder, self._log = rank_folder, log
        self._shared_folder = Path(tempfile.gettempdir(), "waiting-ranks")

    def start(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def start_unless_helper(self) -> None:
        """Start in a forked process, unless a rank has forked it, as for a data loader."""
        if not dist.is_initialized():
            self.start()

    def stop(self) -> None:
        """End the thread. Python aborts if a thread that is in torch's C++ code outlives the interpreter."""
        self._stopping.set()
        self._thread.join()
        self._log.pending()

    def _watch(self) -> None:
        last, since = None, time.monotonic()
        while True:
            cpu_seconds = time.process_time()
            if self._stopping.wait(1):
                return
            waiting = self._waiting() if time.process_time() - cpu_seconds < _IDLE_SHARE else None
            if waiting is None or (waiting, self._log.begun) != last:
                last, since = (waiting, self._log.begun), time.monotonic()
            elif time.monotonic() - since >= _WAITING_SECONDS:
                write_json(self._shared_folder / str(waiting.rank), waiting)
                if waiting.rank == 0:
                    self._end_if_all_wait()

    def _waiting(self) -> records.WaitingRank | None:
        """Return where this rank is, if that is a wait for other ranks which no short timeout will end."""
        pending = self._log.pending()
        if not dist.is_initialized() or any(entry.timeout <= _SHORT_TIMEOUT_SECONDS for entry in pending):
            return None
        frame = main_frame()
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        source = linecache.getline(file, frame.f_lineno)
        waits_for_work = bool(pending) and bool(_WAITS_FOR_WORK.search(file) or ".wait()" in source)
        stack = "".join(traceback.format_stack(frame))
        if not (waits_for_work or file.endswith("distributed_c10d.py")) or "monitored_barrier" in stack:
            return None
        collective = pending[0].collective if pending else None
        return records.WaitingRank(dist.get_rank(), collective, function, script_line(frame), stack)

    def _end_if_all_wait(self) -> None:
        files = [self._shared_folder / str(rank) for rank in range(dist.get_world_size())]
        with suppress(FileNotFoundError):
            if all(time.time() - file.stat().st_mtime < _FRESH_SECONDS for file in files):
                write_json(self._rank_folder / records.DEADLOCK, [json.loads(file.read_bytes()) for file in files])
                os._exit(1)
