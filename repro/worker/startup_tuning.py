"""Work that a rank can be spared. None of it changes what a rank traces or computes."""

from __future__ import annotations

import dis
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from repro.protocol.job import Job


def before_forking(job: Job) -> None:
    """Nothing is done for a job that measures, since most of this keeps objects alive."""
    if job.measuring:
        return
    gc.freeze()  # Or each rank's first full collection copies every page that the import filled.
    if job.model.kind == "litgpt" and hasattr(os, "SCHED_BATCH"):  # A workload may be about a race.
        with suppress(OSError):  # Or each message among crowded ranks takes the core from one that computes.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if job.uses_thunder:
        dis.get_instructions = disassembling_once(dis.get_instructions)


def disassembling_once(get_instructions: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """Thunder's tracer disassembles a function at each call of it, which is a tenth of its time."""
    known: dict[int, tuple[CodeType, list[Any]]] = {}  # By identity: code from two files can be equal.

    def remembered(x: Any, **options: Any) -> Iterator[Any]:
        if options or not isinstance(x, CodeType):
            return get_instructions(x, **options)
        if id(x) not in known:
            known[id(x)] = (x, list(get_instructions(x)))
        return iter(known[id(x)][1])

    return remembered


def with_room_for_frames(work: Callable[[], None]) -> None:
    """Since 3.11, Python maps and unmaps memory whenever the depth of its calls crosses a 16 kB boundary.

    That is another tenth of the tracer's time. A first frame of just over 1 MB is given 2, and the rest fit in.
    """
    work.__code__ = work.__code__.replace(co_stacksize=1 << 17)
    work()
