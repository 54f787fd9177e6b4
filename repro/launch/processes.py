"""The processes of one launch: whether they work, their stacks, and their end."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable

import psutil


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


def any_working(processes: Iterable[psutil.Process]) -> bool:
    """By state and not by processor time, of which a rank on a crowded machine gets little."""
    return any(status(each) in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for each in processes)


def dump_stacks(ranks: Iterable[psutil.Process]) -> None:
    """Each rank answers the signal by writing its stack, even from inside a collective."""
    for process in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR1)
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
