"""The ranks of one machine: the host's own children, or a node's."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from repro.launch import processes
from repro.launch.watchdog import EventFollower
from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.stack.interpreter import WorkerCommand

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_FULL_BYTES, _FULL_FILES = 1 << 20, 8
"""Not 0: a write that failed may have been taken back."""


@dataclass
class Ranks:
    launcher: subprocess.Popen[bytes]
    folder: Path
    scratch: Path
    full_disk: Path | None = None
    """A folder of theirs that had no room left at some time."""
    seen: set[psutil.Process] = field(default_factory=set)
    activity: processes.Activity = field(default_factory=processes.Activity)

    def poll(self) -> int | None:
        """The launcher's exit code, once it has one."""
        code = self.launcher.poll()
        self.full_disk = self.full_disk or next(filter(_is_full, (self.folder, self.scratch)), None)
        return code

    @property
    def excuse(self) -> str | None:
        """Why a failure or a stall may not be theirs. A rank that cannot write cannot say so, and its peers fail."""
        if self.poll() == 0 or self.full_disk is None:
            return None
        return f"the disk that holds {self.full_disk} was full"

    def working(self) -> bool:
        """Since the last call. Until the ranks exist, the launcher is importing the stack for them."""
        if self.poll() is not None:
            return False
        children = processes.descendants(self.launcher)
        self.seen.update(children)
        return self.activity.look(children or [psutil.Process(self.launcher.pid)])

    def dump_stacks(self, events: EventFollower) -> list[int]:
        """Returns the ranks that something had paused."""
        by_pid = {each.pid: each for each in processes.descendants(self.launcher)}
        ranks = {rank: by_pid[event.pid] for rank, event in events.latest.items() if event.pid in by_pid}
        paused = sorted(rank for rank, each in ranks.items() if processes.status(each) == psutil.STATUS_STOPPED)
        for rank in ranks:
            write_json(records.rank_folder(self.folder, rank) / records.STACK_ASKED, time.time())
        processes.dump_stacks(ranks.values())
        return paused


def _is_full(folder: Path) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    blocks, files = (disk.f_bavail, disk.f_favail) if os.geteuid() else (disk.f_bfree, disk.f_ffree)
    return bool(disk.f_blocks and blocks * disk.f_frsize < _FULL_BYTES) or bool(disk.f_files and files < _FULL_FILES)


def job_variables(job: Job, stated: dict[str, str]) -> dict[str, str]:
    """The environment variables that a job sets."""
    variables = {"OMP_NUM_THREADS": "1"}
    if job.device == "cuda" and job.ranks > 1:
        variables["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"  # As in the benchmark; it changes the memory peak.
    return variables | stated | ({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {})


@contextmanager
def start_ranks(command: WorkerCommand, variables: dict[str, str], folder: Path) -> Iterator[Ranks]:
    """On leaving, none of their processes is left."""
    environment = command.environment | variables
    if "PYTHONPATH" in variables and "PYTHONPATH" in command.environment:
        environment["PYTHONPATH"] += os.pathsep + command.environment["PYTHONPATH"]
    with (folder / records.LAUNCH_LOG).open("wb") as log:
        launcher = subprocess.Popen(
            command.arguments,
            cwd=command.folder,
            env=environment,
            stdin=subprocess.PIPE,  # Its closing tells the launcher that we have died.
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    ranks = Ranks(launcher, folder, command.folder)
    try:
        yield ranks
    finally:
        processes.end_all(launcher, ranks.seen)
        if launcher.stdin:
            launcher.stdin.close()
