"""A pass that records values: weights, batches, losses and gradients."""

from __future__ import annotations

import time

import torch

from repro.contract.job import Job, Start
from repro.contract.records import Step
from repro.worker.data import Batch
from repro.worker.recorder import Recorder
from repro.worker.snapshot import write_snapshot
from repro.worker.start import load_shared_start
from repro.worker.subject import Subject, local_part
from repro.worker.train import Trainer, compute_loss


def record_values(subject: Subject, job: Job, start: Start, recorder: Recorder) -> None:
    folder = recorder.pass_folder
    recorder.enter("record")
    if start == "shared":
        load_shared_start(subject, job)
    write_snapshot(folder, "start", subject.parameters())
    write_snapshot(folder, "buffers", subject.buffers())
    losses: list[float] = []
    digests: list[str] = []

    def observe(batch: Batch, logits: torch.Tensor) -> None:
        # In float32: a bfloat16 loss near 5 moves in steps of 0.03.
        losses.append(compute_loss(logits.float(), batch.targets.to(logits.device).flatten()).item())
        digests.extend(batch.digests)

    trainer = Trainer(subject, job.training, recorder.enter, observe)
    for step in range(1, job.training.steps + 1):
        began = time.perf_counter()
        trainer.accumulate(step)
        if step == 1:
            recorder.enter("record", step)
            write_snapshot(folder, "gradients", subject.parameters(), lambda parameter: parameter.grad)
        trainer.update(step)
        recorder.step(Step(step, sum(losses) / len(losses), digests, time.perf_counter() - began))
        losses.clear()
        digests.clear()

    def gradient_rms(parameter: torch.Tensor) -> torch.Tensor | None:
        squares = trainer.optimizer.state.get(parameter, {}).get("exp_avg_sq")
        return None if squares is None else local_part(squares).sqrt()

    recorder.enter("record")
    write_snapshot(folder, "end", subject.parameters())
    write_snapshot(folder, "gradient_rms", subject.parameters(), gradient_rms)
