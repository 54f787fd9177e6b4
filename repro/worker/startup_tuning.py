"""Saves time in jobs that record values on CPU ranks, which the launcher forks after importing the stack once.

The tuning only decides when Python collects garbage and when the kernel switches between ranks. It replaces no code,
and changes nothing that a rank traces or computes. A job that measures memory or time is never tuned, because
garbage that is collected later would change its figures.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from repro.protocol.job import Job


@contextmanager
def importing_for_fork(job: Job) -> Iterator[None]:
    """Tune the launcher's process around its import of the stack. The ranks inherit the result."""
    if job.measuring:
        yield
        return
    gc.disable()  # Nearly everything that an import creates stays alive, so looking for garbage is wasted.
    yield
    gc.freeze()  # Otherwise each rank's first full collection would copy every page that the import filled.
    if not _pauses_collector_for_tracing(job):
        gc.enable()
    # With more ranks than cores, every gloo message would otherwise take the core from a rank that is computing.
    # A user's own code keeps the default policy, since its bug may be a race.
    if not job.model.family.runs_user_code:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def after_step(job: Job) -> None:
    """Resume collecting garbage in a rank, if that was paused for Thunder's tracing in the first step."""
    if _pauses_collector_for_tracing(job) and not gc.isenabled():
        gc.freeze()  # Otherwise the next collection would go through all that the tracer made, and undo the gain.
        gc.enable()


def _pauses_collector_for_tracing(job: Job) -> bool:
    """Return whether to pause. Only a downscaled model is known to leave little garbage in one step."""
    return job.compiler.kind == "thunder_jit" and not job.model.family.runs_user_code
