"""Runs one job's ranks as children of this process, and watches them to their end."""

import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from repro.launch.base import Launcher, LaunchObserver, LaunchRequest
from repro.launch.machine import oom_kills
from repro.launch.ranks import LOOPBACK, Ranks, job_variables, start_ranks
from repro.launch.watchdog import EventFollower, HangDetector
from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.protocol.virtual_gpu import CACHE_VARIABLE
from repro.stack.interpreter import Interpreter, this_image
from repro.utils.cache import held_part

_POLL_SECONDS = 0.1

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
    write_json(folder / records.JOB, job)
    if job.virtual_gpu:
        env = {CACHE_VARIABLE: str(held_part("virtual-gpus"))} | env
    began, kills_before = time.monotonic(), oom_kills()
    ended = records.LaunchRecord("interrupted")
    try:
        with (
            interpreter.worker("train", str(folder.resolve())) as command,
            start_ranks(command, _variables(job, env), folder) as ranks,
        ):
            ended = _watch(ranks, EventFollower(folder, job.processes), HangDetector(timeout, job), on_event, stop)
            if ended.ended != "interrupted" and (excuse := ranks.excuse):
                ended = records.LaunchRecord("node_failed", excuse, failed_node="this machine")
    finally:
        images = [image] if (image := this_image()) else []
        ended = replace(ended, seconds=time.monotonic() - began, oom_kills=oom_kills() - kills_before, images=images)
        write_json(folder / records.LAUNCH, ended)


def _watch(
    ranks: Ranks, events: EventFollower, stall: HangDetector, on_event: OnEvent, stop: threading.Event
) -> records.LaunchRecord:
    while (code := ranks.poll()) is None:
        if stop.wait(_POLL_SECONDS):
            return records.LaunchRecord("interrupted")
        if events.poll():
            stall.restart()
            on_event(events.latest[min(events.latest)])
        if stall.wants_sample and (stalled := stall.sample(ranks.working(), bool(events.latest))):
            return replace(stalled, paused_ranks=ranks.dump_stacks(events))
    return records.LaunchRecord("exited", code=code)


def _variables(job: Job, env: dict[str, str]) -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": LOOPBACK} | job_variables(job, env)


def _interpreter(request: LaunchRequest) -> Interpreter:
    assert isinstance(request.stack, Interpreter), "containers have another launcher"
    return request.stack


def _launch(request: LaunchRequest, observer: LaunchObserver) -> None:
    job, folder = request.job, request.folder
    launch_local(job, folder, _interpreter(request), request.env, request.timeout, observer.entered, observer.stop)


def _commands(request: LaunchRequest) -> str:
    variables = [f"{name}={value}" for name, value in _variables(request.job, request.env).items()]
    worker = [str(_interpreter(request).path), "-m", "repro.worker", "train", str(request.folder.resolve())]
    return shlex.join(["env", *variables, *worker]) + "\n"


LAUNCHER = Launcher(_launch, _commands, lambda site: None)
