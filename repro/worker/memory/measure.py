"""A pass that measures. The job's own steps give the figures; every probe comes after them."""

from __future__ import annotations

import gc
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.protocol.job import ProfilingConfig
from repro.worker.memory.trace import trace_step
from repro.worker.recorder import Recorder
from repro.worker.train import Trainer
from repro.worker.wrapped_model import WrappedModel

_WATCHDOG_SECONDS = 0.3
"""torch holds a collective's tensors until its watchdog, which looks every 0.1 s, has seen the collective end.

A step takes no time on a virtual GPU, so without this pause several steps' tensors would be held at once.
"""


def measure(subject: WrappedModel, measuring: ProfilingConfig, recorder: Recorder) -> None:
    job = subject.task.job
    on_gpu, training = subject.device.type == "cuda", job.training
    meter = _PeakMeter(recorder)
    trainer = Trainer(subject, meter.enter if on_gpu else recorder.enter)
    for step in range(1, training.steps + 1):
        began = time.perf_counter()
        trainer.accumulate(step)
        trainer.update(step)
        recorder.step(records.Step(step, math.nan, [], time.perf_counter() - began))
        if job.virtual_gpu and job.ranks > 1:
            time.sleep(_WATCHDOG_SECONDS)
    if on_gpu:
        meter.enter("record", None)
        memory = records.MemoryRecord(meter.peaks, meter.reserved)
        write_json(recorder.pass_folder / records.MEMORY, memory)
    trainer.enter = recorder.enter

    if measuring.explain or measuring.dump_snapshot:
        snapshot = recorder.folder / records.MEMORY_SNAPSHOT if measuring.dump_snapshot else None
        garbage = _collect_garbage()
        write_json(recorder.pass_folder / records.BREAKDOWN, trace_step(trainer, training.steps + 1, snapshot))
        if garbage and not _collect_garbage():  # Garbage that every step leaves is no matter of chance.
            write_json(recorder.pass_folder / records.MEMORY, replace(memory, garbage=garbage))
    for step in range(training.steps + 1, training.steps + 1 + measuring.growth_steps):
        trainer.accumulate(step)
        trainer.update(step)
        trainer.output = None
        gc.collect()
        device_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"] if on_gpu else None
        growth = records.GrowthSample(device_bytes, _resident_bytes(), len(gc.get_objects()))
        append_json(recorder.pass_folder / records.GROWTH, growth)


class _PeakMeter:
    """The peak of each stretch of training. The largest is what `max_memory_allocated` gives if never reset."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.stretch = recorder, "setup"
        self.peaks: dict[str, int] = {}
        self.reserved = 0

    def enter(self, phase: records.Phase, step: int | None) -> None:
        self.peaks[self.stretch] = max(self.peaks.get(self.stretch, 0), torch.cuda.max_memory_allocated())
        self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        self.stretch = "setup" if step is None else f"first {phase}" if step == 1 else phase
        self.recorder.enter(phase, step)


def _collect_garbage() -> int:
    """Return the bytes of device memory that only reference cycles were holding."""
    before = torch.cuda.memory_allocated()
    gc.collect()
    return int(before - torch.cuda.memory_allocated())


def _resident_bytes() -> int | None:
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else None
