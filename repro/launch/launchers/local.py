"""The launcher that runs a job's ranks on this machine, as children of the host."""

import shlex
import time
from dataclasses import replace
from threading import Event

from repro.launch.base import Launcher, LaunchObserver, LaunchRequest
from repro.launch.machine import oom_kills
from repro.launch.ranks import LOOPBACK, POLL_SECONDS, HangDetector, RankProcesses, job_variables, start_ranks
from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.protocol.virtual_gpu import CACHE_VARIABLE
from repro.stack.interpreter import Interpreter, this_image
from repro.utils.cache import held_part


def _launch(request: LaunchRequest, observer: LaunchObserver) -> None:
    """Run a job's ranks until they exit, stall or are stopped, and record how they ended."""
    job, folder, env = request.job, request.folder, request.env
    write_json(folder / records.JOB, job)
    in_sandbox = request.in_sandbox and not this_image()  # The container is one already.
    if job.virtual_gpu and not in_sandbox:  # A sandbox builds its own, so that it cannot alter the cache.
        env = {CACHE_VARIABLE: str(held_part("virtual-gpus"))} | env
    started_at, kills_before = time.monotonic(), oom_kills()
    record = records.LaunchRecord("interrupted")
    try:
        with start_ranks(_interpreter(request), folder, _variables(job, env), in_sandbox=in_sandbox) as ranks:
            record = _watch(ranks, HangDetector(job, folder, request.timeout, observer.entered), observer.stop)
            if record.ended != "interrupted" and (fault := ranks.infrastructure_fault()):
                record = records.LaunchRecord("node_failed", fault, failed_node="this machine")
    finally:
        images = [image] if (image := this_image()) else []
        seconds, kills = time.monotonic() - started_at, oom_kills() - kills_before
        write_json(folder / records.LAUNCH, replace(record, seconds=seconds, oom_kills=kills, images=images))


def _watch(ranks: RankProcesses, detector: HangDetector, stop: Event) -> records.LaunchRecord:
    """Wait until the ranks exit, stall or are stopped, and return which it was."""
    while (code := ranks.poll()) is None:
        if stop.wait(POLL_SECONDS):
            return records.LaunchRecord("interrupted")
        detector.follow()
        if not detector.wants_sample:
            continue
        if limit := ranks.exceeded_limit():
            return records.LaunchRecord(
                "node_failed", f"the code was stopped, since {limit}", failed_node="the sandbox"
            )
        if stalled := detector.sample(ranks.working()):
            return replace(stalled, paused_ranks=ranks.dump_stacks(detector.events))
    return records.LaunchRecord("exited", code=code)


def _variables(job: Job, env: dict[str, str]) -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": LOOPBACK} | job_variables(job, env)


def _interpreter(request: LaunchRequest) -> Interpreter:
    assert isinstance(request.stack, Interpreter), "the registry gives containers another launcher"
    return request.stack


def _commands(request: LaunchRequest) -> str:
    variables = [f"{name}={value}" for name, value in _variables(request.job, request.env).items()]
    worker = [str(_interpreter(request).path), "-m", "repro.worker", "train", str(request.folder.resolve())]
    return shlex.join(["env", *variables, *worker]) + "\n"


LAUNCHER = Launcher(_launch, _commands, unavailable=lambda site: None)
