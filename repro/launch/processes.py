"""The processes of one launch: whether they work, their stacks, and their end."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable

import psutil

from repro.protocol.records import STACK_SIGNAL

_BUSY_SHARE = 0.15
"""Of one core. A rank that waits in a collective over gloo uses far less."""


def descendants(launcher: subprocess.Popen[bytes]) -> list[psutil.Process]:
    try:
        return psutil.Process(launcher.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


class Activity:
    """Tells whether any process has been at work since the last look.

    By the main thread's state, since a rank on a crowded machine gets little processor time; and by processor
    time, since on a GPU the main thread sleeps while another runs, and compiles, the backward.
    """

    def __init__(self) -> None:
        self._time = time.monotonic()
        self._used: dict[psutil.Process, float] = {}

    def look(self, processes: Iterable[psutil.Process]) -> bool:
        now, used = time.monotonic(), {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                used[process] = sum(process.cpu_times()[:2])
        computed = any(used[each] - self._used.get(each, 0) > _BUSY_SHARE * (now - self._time) for each in used)
        self._time, self._used = now, used
        return computed or any(status(each) in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for each in used)


def dump_stacks(ranks: Iterable[psutil.Process]) -> None:
    """Each rank answers the signal by writing its stack, even from inside a collective."""
    for process in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(STACK_SIGNAL)
            process.resume()
    time.sleep(1)


def end_all(launcher: subprocess.Popen[bytes], known: Iterable[psutil.Process]) -> None:
    """Kill the launcher's process group and whatever left it, and wait until all are gone."""
    processes = {*known, *descendants(launcher)}
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(launcher.pid, signal.SIGKILL)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.wait()
    deadline = time.monotonic() + 30
    gone = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
    while any(status(each) not in gone for each in processes) and time.monotonic() < deadline:
        time.sleep(0.02)
