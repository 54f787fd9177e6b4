"""Repeats a pass on a plain model in a higher precision: the yardstick for the pass's own rounding.

It has the pass's start, batches and optimizer, and its weights are stored in the pass's dtype. It has no wrapper
and no compiler, and averages its gradients through collectives that none of them uses for that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import fmean

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import OptimizerConfig
from repro.worker.models import Batch, task_of
from repro.worker.models.workload import Workload
from repro.worker.probes.gather import from_all
from repro.worker.probes.snapshot import flat_part
from repro.worker.probes.traits import Traits
from repro.worker.probes.values import record_values
from repro.worker.recorder import Recorder
from repro.worker.train import Observer, Trainer
from repro.worker.wrapped_model import WrappedModel

Start = list[tuple[records.ShardSpec, torch.Tensor]]


class _Skipped(Exception):
    """Raised on every rank at once."""


def keep_start(subject: WrappedModel) -> Start | None:
    """This rank's part of it, if the job calibrates and can afford to."""
    job = subject.task.job
    if subject.plain.parameters * job.ranks > job.calibrate_up_to:
        return None
    held = [*subject.parameters(), *subject.buffers()]
    return [(each.piece, flat_part(each.piece, each.tensor).to("cpu", copy=True)) for each in held]


def calibrate(subject: WrappedModel, start: Start | None, recorder: Recorder) -> None:
    recorder.enter("record")
    try:
        if start is None:
            raise _Skipped("the model is too large to train again in a higher precision")
        if any(from_all(subject.task.draws_random)):
            raise _Skipped("the model draws random numbers")
        starts = from_all(start)
        plain = _plain_step(subject, starts, recorder) if isinstance(subject.task, Workload) else None
        with _together():
            trainer = _Precise(subject, starts, recorder)
        record_values(trainer, recorder)
        write_json(recorder.pass_folder / records.SUMMARY, records.PassSummary([], 0, []))
        found = trainer.calibration()
        if plain:
            exact = trainer.first_gradients
            errors = {name: float((each - exact[name]).norm()) for name, each in plain[1].items() if name in exact}
            found = replace(found, plain_loss=plain[0], plain_errors=errors)
    except _Skipped as reason:
        found = records.CalibrationRecord(None, str(reason))
    if dist.get_rank() == 0:
        write_json(recorder.pass_folder / records.CALIBRATION, found)


def _plain_step(like: WrappedModel, starts: list[Start], recorder: Recorder) -> tuple[float, dict[str, torch.Tensor]]:
    """The first loss and gradients in the workload's own dtype: it may compute something else in another."""
    with _together():
        trainer = _Precise(like, starts, recorder, higher=False)
    trainer.observer = losses = _Losses()
    trainer.accumulate(1)
    return fmean(from_all(fmean(losses.seen))), trainer.first_gradients


class _Losses(Observer):
    def __init__(self) -> None:
        self.seen: list[float] = []

    def trained_on(self, batch: Batch, output: torch.Tensor) -> None:
        self.seen.append(output.item())


class _Precise(Trainer):
    def __init__(self, like: WrappedModel, starts: list[Start], recorder: Recorder, higher: bool = True) -> None:
        job = like.task.job
        training = replace(job.training, no_sync=False, prefer_cudnn_attention=False)
        task = task_of(replace(job, training=training, optimizer=_looped(job.optimizer)), like.device)
        model = task.build(like.device)
        self._stored = {name: each.dtype for name, each in model.named_parameters()}
        bits = {torch.finfo(each).bits for each in self._stored.values()}
        if 64 in bits:
            raise _Skipped("no precision is higher than float64")
        self._dtype = torch.float64 if 32 in bits else torch.float32
        _load(model.to(self._dtype) if higher else model, starts)
        self._buffers = [each.clone() for each in model.buffers()]
        self.first_gradients: dict[str, torch.Tensor] = {}
        self._traits: list[Traits] = []
        if isinstance(task, Workload) and higher:
            task.computes_in = self._dtype
        subject = WrappedModel.unwrapped(model, task, recorded=dist.get_rank() == 0)
        super().__init__(subject, lambda _, step: recorder.enter("record", step))

    def accumulate(self, step: int) -> None:
        with _together(), ExitStack() as scope:
            scope.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            self._traits.append(Traits(self.subject.device, self.subject.model))
            if isinstance(self.subject.task, Workload):
                scope.enter_context(self._traits[-1])
            super().accumulate(step)
        self._average()
        if step == 1 and isinstance(self.subject.task, Workload) and dist.get_rank() == 0:
            named = self.subject.model.named_parameters(remove_duplicate=False)
            self.first_gradients = {name: each.grad.clone() for name, each in named if each.grad is not None}

    def _average(self) -> None:
        parameters = list(self.subject.model.parameters())
        used = map(any, zip(*from_all([each.grad is not None for each in parameters]), strict=True))
        parameters = [each for each, anywhere in zip(parameters, used, strict=True) if anywhere]
        parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        flat = torch.cat([each.reshape(-1) for each in parts])
        flat = flat.cpu() if dist.get_backend() == "gloo" else flat
        dist.reduce(flat, 0)
        dist.broadcast(flat, 0)
        for parameter, part in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape) / dist.get_world_size())

    def update(self, step: int) -> None:
        super().update(step)
        for name, parameter in self.subject.model.named_parameters():
            parameter.detach().copy_(parameter.detach().to(self._stored[name]))

    def calibration(self) -> records.CalibrationRecord:
        ranks = from_all([(each.autocast, each.routes, each.kinks) for each in self._traits])
        steps = list(zip(*ranks, strict=True))
        return records.CalibrationRecord(
            dtype=str(self._dtype).removeprefix("torch."),
            autocast=next((each[0] for step in steps for each in step if each[0]), None),
            order=self._traits[0].order,
            keeps_state=not all(map(torch.equal, self._buffers, self.subject.model.buffers())),
            routes=any(each[1] for step in steps for each in step),
            kinks={
                dtype: [sum(each[2][dtype] for each in step) / len(step) for step in steps]
                for dtype in self._traits[0].kinks
            },
        )


def _looped(optimizer: OptimizerConfig) -> OptimizerConfig:
    return replace(optimizer, implementation="loop")


def _load(model: torch.nn.Module, starts: list[Start]) -> None:
    """The weights of the first replica, and this rank's own buffers."""
    parameters, buffers = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_buffers())
    whole = {name: torch.full((each.numel(),), math.nan, dtype=each.dtype) for name, each in parameters.items()}
    for piece, values in (each for start in starts for each in start):
        if piece.name in whole and piece.replica == 0:
            whole[piece.name][piece.offset : piece.offset + piece.count] = values
    own = {piece.name: values for piece, values in starts[dist.get_rank()] if piece.name in buffers}
    for name, values in (whole | own).items():
        target = (parameters | buffers)[name].detach()
        target.copy_(values.view(target.shape))


@contextmanager
def _together() -> Iterator[None]:
    """If the block fails on one rank, it fails on all, so that none waits for the others."""
    reason = None
    try:
        yield
    except _Skipped as error:
        reason = str(error)
    except Exception as error:
        reason = f"the model does not train in a higher precision ({type(error).__name__}: {error})"
    if first := next(filter(None, from_all(reason)), None):
        raise _Skipped(first)
