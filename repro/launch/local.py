"""Runs one job's ranks on this machine, and watches them to their end."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from repro.contract import records
from repro.contract.files import write_json
from repro.contract.job import Job
from repro.launch import processes
from repro.launch.events import EventFollower
from repro.launch.machine import oom_kills
from repro.stack.interpreter import Interpreter

IDLE_SECONDS = 60.0
"""Ranks that have all been asleep this long are hung: there is no need to wait for the case's timeout."""
_POLL_SECONDS = 0.1
_IDLE_SHARE = 0.1

OnEvent = Callable[[records.Event], None]


def launch_local(
    job: Job,
    folder: Path,
    interpreter: Interpreter,
    env: dict[str, str],
    timeout: float,
    on_event: OnEvent,
    stop: threading.Event,
) -> None:
    """Whatever ends the launch, `stop` included, its record is written and none of its processes is left."""
    write_json(folder / records.JOB, job)
    began, kills_before = time.monotonic(), oom_kills()
    launch = records.Launch("interrupted")
    with interpreter.worker("train", str(folder.resolve())) as command, (folder / records.LAUNCH_LOG).open("wb") as log:
        launcher = subprocess.Popen(
            command.arguments,
            cwd=command.folder,
            env=_environment(job, command.environment, env),
            stdin=subprocess.PIPE,  # Its closing tells the launcher that we have died.
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        watch = _Watch(launcher, EventFollower(folder, job.processes), timeout)
        try:
            launch = watch.until_end(on_event, stop)
        finally:
            processes.end_all(launcher, watch.seen)
            if launcher.stdin:
                launcher.stdin.close()
            launch = replace(launch, seconds=time.monotonic() - began, oom_kills=oom_kills() - kills_before)
            write_json(folder / records.LAUNCH, launch)


def _environment(job: Job, inherited: dict[str, str], stated: dict[str, str]) -> dict[str, str]:
    environment = inherited | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    if job.device == "cuda" and job.ranks > 1:
        environment["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"  # As in the benchmark; it changes the memory peak.
    environment |= stated
    if "PYTHONPATH" in stated and "PYTHONPATH" in inherited:
        environment["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    if job.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


class _Watch:
    def __init__(self, launcher: subprocess.Popen[bytes], events: EventFollower, timeout: float) -> None:
        self.launcher, self.events, self.timeout = launcher, events, timeout
        self.seen: set[psutil.Process] = set()

    def until_end(self, on_event: OnEvent, stop: threading.Event) -> records.Launch:
        window = min(self.timeout, IDLE_SECONDS)
        samples: deque[tuple[float, bool]] = deque()
        activity = processes.Activity()
        last_event = last_sample = time.monotonic()
        while (code := self.launcher.poll()) is None:
            if stop.wait(_POLL_SECONDS):
                return records.Launch("interrupted")
            now = time.monotonic()
            if self.events.poll():
                last_event = now
                samples.clear()
                on_event(self.events.latest[min(self.events.latest)])
            if now - last_sample < min(0.5, window / 20):
                continue
            last_sample = now
            children = processes.descendants(self.launcher)
            self.seen.update(children)
            # Until the ranks exist, the launcher is importing the stack for them.
            samples.append((now, activity.look(children or [psutil.Process(self.launcher.pid)])))
            while samples[0][0] < now - window:
                samples.popleft()
            busy = sum(working for _, working in samples) > _IDLE_SHARE * len(samples)
            limit = self.timeout if busy else window
            if now - last_event > (limit if self.events.latest else max(limit, IDLE_SECONDS)):
                return self._stalled(children, now - last_event, busy)
        return records.Launch("exited", code=code)

    def _stalled(self, children: list[psutil.Process], seconds: float, busy: bool) -> records.Launch:
        by_pid = {each.pid: each for each in children}
        ranks = {rank: by_pid[event.pid] for rank, event in self.events.latest.items() if event.pid in by_pid}
        paused = sorted(rank for rank, each in ranks.items() if processes.status(each) == psutil.STATUS_STOPPED)
        processes.dump_stacks(ranks.values())
        return records.Launch("stalled", f"no progress for {seconds:.0f} s", busy=busy, paused_ranks=paused)
