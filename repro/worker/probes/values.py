"""A pass that records values: weights, batches, losses and gradients."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from typing import Any

import torch

from repro.protocol.records import Step
from repro.worker.models import Batch
from repro.worker.probes.gather import from_all
from repro.worker.probes.history import History
from repro.worker.probes.sketch import Trained
from repro.worker.probes.snapshot import Read, flat_part, pool_snapshot, snapshot_writer
from repro.worker.recorder import Recorder
from repro.worker.train import Observer, Trainer
from repro.worker.wrapped_model import WrappedModel, local_part


class _Steps(Observer):
    def __init__(self, subject: WrappedModel, history: History) -> None:
        self._task, self._history = subject.task, history
        self._losses: list[float] = []
        self._digests: list[str] = []

    def forward(self, step: int, index: int) -> AbstractContextManager[Any]:
        return self._history.outputs(step, index)

    def trained_on(self, batch: Batch, output: torch.Tensor) -> None:
        # In float32 at least: a bfloat16 loss near 5 moves in steps of 0.03.
        self._losses.append(self._task.loss(output.to(torch.promote_types(output.dtype, torch.float32)), batch).item())
        self._digests += batch.digests

    def finish(self, step: int, seconds: float) -> Step:
        record = Step(step, sum(self._losses) / len(self._losses), self._digests, seconds)
        self._losses, self._digests = [], []
        return record


def record_values(trainer: Trainer, recorder: Recorder) -> None:
    subject, folder = trainer.subject, recorder.pass_folder
    job = subject.task.job
    recorder.enter("record")
    snapshot, history = snapshot_writer(job), History(subject)
    snapshot(folder, "start", subject.parameters())
    snapshot(folder, "buffers", subject.buffers())
    sketched = [held for held in subject.parameters() if job.pooled_samples and held.piece.stride > 1]
    starts = {held.piece.name: flat_part(held.piece, held.tensor).to("cpu", copy=True) for held in sketched}
    history.weights(0)
    trainer.observer = steps = _Steps(subject, history)
    for step in range(1, job.training.steps + 1):
        began = time.perf_counter()
        trainer.accumulate(step)
        recorder.enter("record", step)
        history.gradients(step)
        if step == 1:
            snapshot(folder, "gradients", subject.parameters(), lambda parameter: parameter.grad)
        trainer.update(step)
        recorder.step(steps.finish(step, time.perf_counter() - began))
        recorder.enter("record", step)
        history.weights(step)

    def mean_squares(parameter: torch.Tensor) -> torch.Tensor | None:
        return trainer.optimizer.state.get(parameter, {}).get("exp_avg_sq")

    def gradient_rms(parameter: torch.Tensor) -> torch.Tensor | None:
        squares = mean_squares(parameter)
        return None if squares is None else local_part(squares).sqrt()

    recorder.enter("record")
    if job.pooled_samples:
        pool_snapshot(folder, "end", subject.parameters(), trained=_trained(subject, starts, mean_squares))
    else:
        snapshot(folder, "end", subject.parameters())
    snapshot(folder, "gradient_rms", subject.parameters(), gradient_rms)
    history.write(folder)


def _trained(subject: WrappedModel, starts: dict[str, torch.Tensor], mean_squares: Read) -> dict[str, Trained]:
    squares: dict[str, torch.Tensor | None] = {}
    own = {}
    for held in (each for each in subject.parameters() if each.piece.name in starts):
        name, found = held.piece.name, mean_squares(held.tensor)
        squares[name] = flat = None if found is None else flat_part(held.piece, found)
        own[name] = (0.0 if flat is None else float(flat.sum(dtype=torch.float32)), held.piece.count)
    ranks, trained = from_all(own), {}
    for name in squares:
        total, elements = map(sum, zip(*(each[name] for each in ranks if name in each), strict=True))
        trained[name] = Trained(starts[name], squares[name], total / max(elements, 1))
    return trained
