"""A pass that records values: weights, batches, losses and gradients."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from repro.contract.job import Job, Start
from repro.contract.records import Step
from repro.worker.data import Batch
from repro.worker.recorder import Recorder
from repro.worker.sketch import Trained
from repro.worker.snapshot import Read, flat_part, pool_snapshot, write_snapshot
from repro.worker.start import load_shared_start
from repro.worker.subject import Subject, local_part
from repro.worker.train import Trainer, compute_loss


def record_values(subject: Subject, job: Job, start: Start, recorder: Recorder) -> None:
    folder = recorder.pass_folder
    recorder.enter("record")
    if start == "shared":
        load_shared_start(subject, job)
    snapshot = pool_snapshot if job.pooled_samples else write_snapshot
    snapshot(folder, "start", subject.parameters())
    snapshot(folder, "buffers", subject.buffers())
    sketched = [held for held in subject.parameters() if job.pooled_samples and held.piece.stride > 1]
    starts = {held.piece.name: flat_part(held.piece, held.tensor).to("cpu", copy=True) for held in sketched}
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
            snapshot(folder, "gradients", subject.parameters(), lambda parameter: parameter.grad)
        trainer.update(step)
        recorder.step(Step(step, sum(losses) / len(losses), digests, time.perf_counter() - began))
        losses.clear()
        digests.clear()

    def mean_squares(parameter: torch.Tensor) -> torch.Tensor | None:
        return trainer.optimizer.state.get(parameter, {}).get("exp_avg_sq")

    def gradient_rms(parameter: torch.Tensor) -> torch.Tensor | None:
        squares = mean_squares(parameter)
        return None if squares is None else local_part(squares).sqrt()

    recorder.enter("record")
    if job.pooled_samples:
        pool_snapshot(folder, "end", subject.parameters(), trained=_trained(subject, starts, mean_squares))
    else:
        write_snapshot(folder, "end", subject.parameters())
    snapshot(folder, "gradient_rms", subject.parameters(), gradient_rms)


def _trained(subject: Subject, starts: dict[str, torch.Tensor], mean_squares: Read) -> dict[str, Trained]:
    squares: dict[str, torch.Tensor | None] = {}
    own = {}
    for held in (each for each in subject.parameters() if each.piece.name in starts):
        name, found = held.piece.name, mean_squares(held.tensor)
        squares[name] = flat = None if found is None else flat_part(held.piece, found)
        own[name] = (0.0 if flat is None else float(flat.sum(dtype=torch.float32)), held.piece.count)
    ranks: list[dict[str, tuple[float, int]]] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(ranks, own)
    trained = {}
    for name in squares:
        total, elements = map(sum, zip(*(each[name] for each in ranks if name in each), strict=True))
        trained[name] = Trained(starts[name], squares[name], total / max(elements, 1))
    return trained
