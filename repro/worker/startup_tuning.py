"""Tunes the launcher's process before it forks CPU ranks, which inherit the settings."""

import gc
import os
from contextlib import suppress

from repro.protocol.job import Job


def before_forking(job: Job) -> None:
    if job.measuring:
        return
    gc.freeze()
    if not job.model.family.runs_user_code:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
