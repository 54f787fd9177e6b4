"""One training step, as Thunder's benchmark takes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol.records import Phase
from repro.worker import compat
from repro.worker.models import Batch
from repro.worker.virtual_gpu.backward import run_backward
from repro.worker.wrapped_model import WrappedModel

Enter = Callable[[Phase, "int | None"], None]


class Observer:
    """Used as it is, it observes nothing."""

    def forward(self, step: int, index: int) -> AbstractContextManager[Any]:
        """Around the forward of each micro-batch."""
        return nullcontext()

    def trained_on(self, batch: Batch, output: torch.Tensor) -> None:
        """After its backward."""


class Trainer:
    def __init__(self, subject: WrappedModel, enter: Enter) -> None:
        self.subject, self.training, self.enter = subject, subject.task.job.training, enter
        self.observer = Observer()
        enter("optimizer", None)
        self.optimizer = _optimizer(subject)
        # The benchmark's logits live until its next forward returns, and that counts in its peak.
        self.output: torch.Tensor | None = None

    def accumulate(self, step: int) -> None:
        last = self.training.accumulation - 1
        with ExitStack() as scope:
            if self.training.prefer_cudnn_attention:
                scope.enter_context(compat.cudnn_attention_first())
            with ExitStack() as unsynced:
                if self.training.no_sync:
                    unsynced.enter_context(self.subject.scheme.no_sync(self.subject.module))
                for micro_step in range(last):
                    self._forward_backward(step, micro_step)
            self._forward_backward(step, last)

    def update(self, step: int) -> None:
        self.enter("optimizer", step)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        if self.subject.device.type == "cuda":
            torch.cuda.synchronize()

    def _forward_backward(self, step: int, micro_step: int) -> None:
        task, index = self.subject.task, dist.get_rank() * self.training.accumulation + micro_step
        self.enter("forward", step)
        batch = task.batch(step, index)
        with self.observer.forward(step, index):
            self.output = task.forward(self.subject.module, batch)
        loss = task.loss(self.output, batch) / self.training.accumulation
        self.enter("backward", step)
        run_backward(loss, task.job)
        self.observer.trained_on(batch, self.output.detach())


def _optimizer(subject: WrappedModel) -> torch.optim.Optimizer:
    spec, training = subject.task.job.optimizer, subject.task.job.training
    how = spec.implementation or ("fused" if subject.device.type == "cuda" else "loop")
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[spec.name]
    return kind(
        subject.module.parameters(),
        lr=training.learning_rate,
        weight_decay=training.weight_decay,
        **({"momentum": spec.momentum} if spec.name == "sgd" else {"betas": tuple(training.betas)}),
        **({"fused": True} if how == "fused" else {"foreach": how == "foreach"}),
    )
