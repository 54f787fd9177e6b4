"""The training loop of one pass."""

from __future__ import annotations

import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from repro.contract.job import Job, Training
from repro.contract.records import Step
from repro.worker import compat
from repro.worker.data import IGNORED_TARGET, micro_batch
from repro.worker.recorder import Recorder
from repro.worker.snapshot import write_snapshot
from repro.worker.subject import Subject, local_part

_PROBE_ROWS = 64


def train(subject: Subject, job: Job, recorder: Recorder) -> None:
    training, folder = job.training, recorder.pass_folder
    write_snapshot(folder, "start", subject.parameters())
    write_snapshot(folder, "buffers", subject.buffers())
    recorder.enter("optimizer")
    optimizer = torch.optim.AdamW(
        subject.module.parameters(),
        lr=training.learning_rate,
        betas=tuple(training.betas),
        weight_decay=training.weight_decay,
        fused=subject.device.type == "cuda",
    )
    passes = _MicroSteps(subject, training, recorder)
    for step in range(1, training.steps + 1):
        began = time.perf_counter()
        losses, digests = passes.accumulate(step)
        if step == 1:
            recorder.enter("record", step)
            write_snapshot(folder, "gradients", subject.parameters(), lambda parameter: parameter.grad)
        recorder.enter("optimizer", step)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        loss = torch.stack(losses).mean().item()
        recorder.step(Step(step, loss, digests, time.perf_counter() - began))

    def gradient_rms(parameter: torch.Tensor) -> torch.Tensor | None:
        squares = optimizer.state.get(parameter, {}).get("exp_avg_sq")
        return None if squares is None else local_part(squares).sqrt()

    recorder.enter("record")
    write_snapshot(folder, "end", subject.parameters())
    write_snapshot(folder, "gradient_rms", subject.parameters(), gradient_rms)


class _MicroSteps:
    def __init__(self, subject: Subject, training: Training, recorder: Recorder) -> None:
        self.subject, self.training, self.recorder = subject, training, recorder
        # As in Thunder's benchmark, the logits live until the next forward returns. That counts in the peak.
        self.logits: torch.Tensor | None = None

    def accumulate(self, step: int) -> tuple[list[torch.Tensor], list[str]]:
        """Run the step's micro-batches. Returns their float32 losses and the digests of their samples."""
        last = self.training.accumulation - 1
        with ExitStack() as scope:
            if self.training.prefer_cudnn_attention:
                scope.enter_context(compat.cudnn_attention_first())
            with ExitStack() as unsynced:
                if self.training.no_sync:
                    unsynced.enter_context(self.subject.scheme.no_sync(self.subject.module))
                results = [self._forward_backward(step, micro_step) for micro_step in range(last)]
            results.append(self._forward_backward(step, last))
        return [loss for loss, _ in results], [digest for _, digests in results for digest in digests]

    def _forward_backward(self, step: int, micro_step: int) -> tuple[torch.Tensor, list[str]]:
        subject = self.subject
        self.recorder.enter("forward", step)
        batch = micro_batch(self.training, subject.model.config.block_size, dist.get_rank(), step, micro_step)
        self.logits = subject.module(batch.inputs.to(subject.device)).flatten(0, 1)
        targets = batch.targets.to(subject.device).flatten()
        loss = cross_entropy(self.logits, targets, ignore_index=IGNORED_TARGET) / self.training.accumulation
        self.recorder.enter("backward", step)
        loss.backward()
        return _float32_loss(self.logits.detach(), targets), batch.digests


def _float32_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A bfloat16 loss near 5 moves in steps of 0.03. A few rows at a time, this costs next to no memory."""
    parts = [
        cross_entropy(rows.float(), wanted, ignore_index=IGNORED_TARGET, reduction="sum")
        for rows, wanted in zip(logits.split(_PROBE_ROWS), targets.split(_PROBE_ROWS), strict=True)
    ]
    return torch.stack(parts).sum() / (targets != IGNORED_TARGET).sum()
