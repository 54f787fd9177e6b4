"""Supervises running ranks: starts them, follows their progress, detects a hang, and kills them.

`RankProcesses` holds the ranks of one machine, for the local launcher or for a node's agent. `HangDetector` always runs
on the host. It reads the events that each rank appends to a file whenever it enters a phase, such as the forward of a
step. The event files of ranks on nodes are copied to the host as they grow, so one detector serves every launcher.
"""

import json
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from repro.launch.sandbox import Sandbox
from repro.protocol import records
from repro.protocol.flight_record import DUMP_MARKER
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.stack.interpreter import Interpreter

LOOPBACK = "lo"
"""The name of the loopback interface."""
POLL_SECONDS = 0.1
"""The pause between two looks at a running launch."""
_IDLE_SECONDS = 60.0
"""Ranks that have all been asleep this long are hung, so there is no need to wait for the case's timeout."""
_IDLE_SHARE = 0.1
"""The ranks count as asleep if they were working in no more than this share of the recent samples."""
_BUSY_SHARE = 0.15
"""A process that uses more than this share of one core is working. A rank that waits in gloo uses far less."""
_ACTIVE_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_STACK_SECONDS = 2
"""How long stalled ranks get to write their stacks, and to begin their flight records."""
_FLIGHT_RECORD_SECONDS = 30
"""How long they get to finish those records."""
_FULL_BYTES, _FULL_FILES = 1 << 20, 8
"""A disk with less room than this is full. The limits are not 0, because a failed write may have been undone."""

OnEvent = Callable[[records.Event], None]


class EventFollower:
    """Reads the ranks' event files while they are being written, and keeps the latest event of each rank."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._paths = [records.rank_folder(folder, rank) / records.EVENTS for rank in range(ranks)]
        self._offsets = [0] * ranks
        self.latest: dict[int, records.Event] = {}

    def poll(self) -> bool:
        """Read the new events, and return whether there were any. A half-written line is left for the next call."""
        advanced = False
        for rank, path in enumerate(self._paths):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._offsets[rank])
                if whole_lines := file.read().rpartition(b"\n")[0]:
                    self._offsets[rank] += len(whole_lines) + 1
                    self.latest[rank] = records.Event(**json.loads(whole_lines.rpartition(b"\n")[2]))
                    advanced = True
        return advanced


class HangDetector:
    """Decides when the ranks of a launch have gone too long without entering a new phase.

    Ranks that are still computing get the case's whole `timeout`, and ranks that are asleep get at most a minute. The
    owner calls `follow` often, and `sample` to say whether any rank has been working.
    """

    def __init__(self, job: Job, folder: Path, timeout: float, on_event: OnEvent) -> None:
        self.events = EventFollower(folder, job.processes)
        self._timeout, self._on_event = timeout, on_event
        # A script that runs its own training loop reports no phases, and may have good reasons to sleep.
        self._idle_limit = timeout if job.model.family.trains_itself else min(timeout, _IDLE_SECONDS)
        self._samples: deque[tuple[float, bool]] = deque()
        self._progressed_at = self._sampled_at = time.monotonic()

    def follow(self) -> None:
        """Read the ranks' new events. If there are any, restart the wait and report the lowest rank's phase."""
        if self.events.poll():
            self.restart()
            self._on_event(self.events.latest[min(self.events.latest)])

    def restart(self) -> None:
        """Count the wait for progress from now."""
        self._progressed_at = time.monotonic()
        self._samples.clear()

    @property
    def wants_sample(self) -> bool:
        """Whether the next sample is due."""
        return time.monotonic() - self._sampled_at >= min(0.5, self._idle_limit / 20)

    def sample(self, working: bool, age: float = 0.0) -> records.LaunchRecord | None:
        """Note whether any rank was working `age` seconds ago, and return the launch's record if it had stalled."""
        self._sampled_at = time.monotonic()
        observed_at = self._sampled_at - age
        self._samples.append((observed_at, working))
        while self._samples[0][0] < observed_at - self._idle_limit:
            self._samples.popleft()
        busy = sum(was_working for _, was_working in self._samples) > _IDLE_SHARE * len(self._samples)
        limit = self._timeout if busy else self._idle_limit
        if not self.events.latest:  # A short timeout must not cut off the imports before the first phase.
            limit = max(limit, _IDLE_SECONDS)
        waited = observed_at - self._progressed_at
        if waited <= limit:
            return None
        return records.LaunchRecord("stalled", f"no progress for {waited:.0f} s", busy=busy)


class RankProcesses:
    """The worker process of a launch on this machine, and the ranks that it has started."""

    def __init__(
        self, worker: subprocess.Popen[bytes], folder: Path, scratch: Path, sandbox: Sandbox | None = None
    ) -> None:
        """`folder` receives the ranks' records, and `scratch` holds their temporary files."""
        self.worker, self._folder, self._scratch, self._sandbox = worker, folder, scratch, sandbox
        self.seen: set[psutil.Process] = set()
        """Every descendant of the worker that has been seen, including any that has since lost its parent."""
        self._full_folder: Path | None = None
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._cpu_read_at = time.monotonic()
        self._worked_at: dict[psutil.Process, float] = {}
        """When each process was last seen to work."""

    def poll(self) -> int | None:
        """Return the worker's exit code, or None while it runs. Also note whether a disk is full at this moment."""
        code = self.worker.poll()
        self._full_folder = self._full_folder or next(filter(_is_full, (self._folder, self._scratch)), None)
        return code

    def infrastructure_fault(self) -> str | None:
        """Return a fault of this machine that could explain a failure or a stall, or None if there was none.

        A rank that finds the disk full cannot record that, and its peers then fail as if it had hit a bug.
        """
        if self.poll() == 0 or self._full_folder is None:
            return None
        return f"the disk that holds {self._full_folder} was full"

    def exceeded_limit(self) -> str | None:
        """Return which limit of the sandbox the ranks have passed, or None if they have none or keep to them."""
        return self._sandbox.exceeded_limit(self._descendants()) if self._sandbox else None

    def working(self) -> bool:
        """Return whether any rank has been working since the last call.

        There are two signs of work. One is the state of the main thread, since a rank on a crowded machine gets little
        CPU time. The other is CPU time, since on a GPU the main thread sleeps while another thread compiles and runs
        the backward.
        """
        if self.poll() is not None:
            return False
        descendants = self._descendants()
        self.seen.update(descendants)
        now, cpu_seconds = time.monotonic(), {}
        # Until the ranks exist, the worker is importing the stack for them.
        for process in descendants or [psutil.Process(self.worker.pid)]:
            with suppress(psutil.NoSuchProcess):
                cpu_seconds[process] = sum(process.cpu_times()[:2])
        threshold = _BUSY_SHARE * (now - self._cpu_read_at)
        working = [
            process
            for process, used in cpu_seconds.items()
            if used - self._cpu_seconds.get(process, 0) > threshold or _status(process) in _ACTIVE_STATES
        ]
        self._cpu_read_at, self._cpu_seconds = now, cpu_seconds
        self._worked_at.update(dict.fromkeys(working, now))
        return bool(working)

    def dump_stacks(self, events: EventFollower, while_waiting: Callable[[], None] = lambda: None) -> list[int]:
        """Make every rank write its Python stack and any flight record. Return the ranks that SIGSTOP had paused.

        A rank answers the signal even from inside a collective.
        """
        by_pid = {process.pid: process for process in self._descendants()}
        ranks = {rank: by_pid[event.pid] for rank, event in events.latest.items() if event.pid in by_pid}
        paused = sorted(rank for rank, process in ranks.items() if _status(process) == psutil.STATUS_STOPPED)
        for rank, process in ranks.items():
            write_json(records.rank_folder(self._folder, rank) / records.ASLEEP, self._seconds_asleep(process))
            write_json(records.rank_folder(self._folder, rank) / records.STACK_ASKED, time.time())
        # A sandbox hides which processes are ranks. Any other ignores the signal.
        for process in by_pid.values() if self._sandbox else ranks.values():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(records.STACK_SIGNAL)
                process.resume()
        asked_at = time.monotonic()
        while time.monotonic() - asked_at < (_FLIGHT_RECORD_SECONDS if self._is_dumping() else _STACK_SECONDS):
            time.sleep(POLL_SECONDS)
            while_waiting()
        return paused

    def _is_dumping(self) -> bool:
        return any(self._folder.glob(f"rank-*/{DUMP_MARKER.format('*')}"))

    def _seconds_asleep(self, rank: psutil.Process) -> float:
        """Return how long ago the rank, or any process that it has started, was last seen to work."""
        with suppress(psutil.NoSuchProcess):
            times = [self._worked_at.get(process, 0) for process in (rank, *rank.children(recursive=True))]
            return time.monotonic() - max(times) if any(times) else 0
        return 0

    def kill(self) -> None:
        """Kill the worker's process group and every process that has left it, and wait until all are gone."""
        processes = {*self.seen, *self._descendants()}
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.worker.pid, signal.SIGKILL)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.worker.wait()
        deadline = time.monotonic() + 30
        gone = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
        while any(_status(process) not in gone for process in processes) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _descendants(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.worker.pid).children(recursive=True)
        return []


def _status(process: psutil.Process) -> str:
    """Return the state of a process's main thread, or `STATUS_DEAD` if the process no longer exists."""
    with suppress(psutil.NoSuchProcess):
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    return psutil.STATUS_DEAD


def _is_full(folder: Path) -> bool:
    """Return whether the file system of a folder has run out of blocks or inodes. Root may use the reserved ones."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        blocks, files = (disk.f_bavail, disk.f_favail) if os.geteuid() else (disk.f_bfree, disk.f_ffree)
        return bool((disk.f_blocks and blocks * disk.f_frsize < _FULL_BYTES) or (disk.f_files and files < _FULL_FILES))
    return False


def job_variables(job: Job, stated: dict[str, str]) -> dict[str, str]:
    """Return the environment variables of a job's ranks, given those that the site and the case state."""
    defaults = {"OMP_NUM_THREADS": "1"}
    if job.device == "cuda" and job.ranks > 1 and not job.model.family.trains_itself:
        defaults["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"  # Thunder's benchmark sets it, and it changes peak memory.
    return defaults | stated | ({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {})


@contextmanager
def start_ranks(
    python: Interpreter,
    folder: Path,
    variables: dict[str, str],
    *rendezvous: str,
    source: dict[str, str] | None = None,
    in_sandbox: bool = False,
) -> Iterator[RankProcesses]:
    """Start the worker on the job in `folder`, and kill it and all its ranks when the block ends.

    With several nodes, `rendezvous` is this node's number, the number of nodes, and node 0's address and port. An agent
    passes the worker's `source` that the host sent, and by default the worker is that of this package.
    """
    with python.worker("train", str(folder.resolve()), *rendezvous, source=source) as command:
        arguments, environment = command.arguments, command.environment | variables
        if "PYTHONPATH" in variables and "PYTHONPATH" in command.environment:
            environment["PYTHONPATH"] += os.pathsep + command.environment["PYTHONPATH"]
        if sandbox := Sandbox(python, command.folder, folder) if in_sandbox else None:
            # bubblewrap itself runs outside, where a variable of the case, such as LD_PRELOAD, must not reach it.
            settings = (word for name, value in variables.items() for word in ("--setenv", name, value))
            program, *options = sandbox.arguments()
            arguments = [program, *settings, *options, *arguments[:-1], str(sandbox.folder)]
            environment = sandbox.environment(command.environment)
        with (folder / records.LAUNCH_LOG).open("wb") as log:
            worker = subprocess.Popen(
                arguments,
                cwd=command.folder,
                env=environment,
                stdin=subprocess.PIPE,  # If this process dies, the pipe closes, and the worker then kills its ranks.
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        ranks = RankProcesses(worker, folder, command.folder, sandbox)
        with worker:
            try:
                yield ranks
            finally:
                ranks.kill()
                if sandbox:
                    sandbox.copy_out_records()
