"""One training step, as Thunder's benchmark takes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from repro.contract.job import Training
from repro.contract.records import Phase
from repro.worker import compat
from repro.worker.data import IGNORED_TARGET, Batch, micro_batch
from repro.worker.subject import Subject

Enter = Callable[[Phase, "int | None"], None]
Observe = Callable[[Batch, torch.Tensor], None]
"""Called with each micro-batch and its logits, after their backward."""


class Trainer:
    def __init__(self, subject: Subject, training: Training, enter: Enter, observe: Observe | None = None) -> None:
        self.subject, self.training, self.enter, self.observe = subject, training, enter, observe
        enter("optimizer", None)
        self.optimizer = torch.optim.AdamW(
            subject.module.parameters(),
            lr=training.learning_rate,
            betas=tuple(training.betas),
            weight_decay=training.weight_decay,
            fused=subject.device.type == "cuda",
        )
        # The benchmark's logits live until its next forward returns, and that counts in its peak.
        self.logits: torch.Tensor | None = None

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
        subject = self.subject
        self.enter("forward", step)
        batch = micro_batch(self.training, subject.model.config.block_size, dist.get_rank(), step, micro_step)
        self.logits = subject.module(batch.inputs.to(subject.device)).flatten(0, 1)
        loss = compute_loss(self.logits, batch.targets.to(subject.device).flatten()) / self.training.accumulation
        self.enter("backward", step)
        loss.backward()
        if self.observe:
            self.observe(batch, self.logits.detach())


def compute_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits, targets, ignore_index=IGNORED_TARGET)
