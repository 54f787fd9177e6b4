"""Reads the training that a script's ranks were seen to do, so that it is judged like the worker's own."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from repro.protocol import records
from repro.protocol.job import CompilerConfig, Job, OptimizerConfig
from repro.protocol.sketches import ShardSketch, StepSketches, history_rows
from repro.results.finding import Inconclusive
from repro.results.history import History
from repro.results.reader import LaunchRecords, PassRecords
from repro.results.tensors import epsilon

_SKETCH_INDEX = TypeAdapter(list[tuple[records.Stage, str, int, int, bool]])
_MOST_RANKS = 4096


class ScriptRecords(PassRecords):
    """The steps of a script. Its `job` has the steps, the optimizer and the ranks that were observed."""

    def __init__(self, parent: LaunchRecords, loss_factor: float = 1.0) -> None:
        """`loss_factor` turns the mean over the ranks of what they pass to `backward` into the loss."""
        super().__init__(parent, "main")
        self.loss_factor = loss_factor

    @cached_property
    def folders(self) -> list[Path]:
        """The folder of each rank that trained. A script may have started those ranks itself."""
        if not self.finished:
            raise Inconclusive(f"{self.name} did not finish")
        first = self._folder_of(0) / records.OBSERVED
        if not first.exists():
            raise Inconclusive(f"no optimizer step of {self.name} was seen, so it has no values to judge")
        ranks = self.parent.read(records.ObservedTraining, first).ranks
        if not 0 < ranks <= _MOST_RANKS:
            raise self.parent.damaged(first)
        return list(map(self._folder_of, range(ranks)))

    def _folder_of(self, rank: int) -> Path:
        return records.rank_folder(self.parent.folder, rank) / records.TRAINING

    @cached_property
    def observed(self) -> list[records.ObservedTraining]:
        """What each rank was seen to do."""
        observed = self.by_rank(records.ObservedTraining, records.OBSERVED)
        if len({rank.steps for rank in observed}) > 1:
            raise Inconclusive(f"the ranks of {self.name} took different numbers of steps")
        return observed

    @cached_property
    def job(self) -> Job:
        seen, job = self.observed[0], self.parent.job
        training = replace(
            job.training,
            steps=seen.steps,
            accumulation=seen.micro_steps,
            learning_rate=seen.learning_rate,
            weight_decay=seen.weight_decay,
        )
        return replace(
            job,
            ranks=seen.ranks,
            training=training,
            optimizer=OptimizerConfig(seen.optimizer),
            compiler=CompilerConfig("inductor" if seen.is_compiled else "eager", []),
            allow_tf32=job.uses_real_gpu,
            pooled_samples=None,
        )

    @cached_property
    def summaries(self) -> list[records.PassSummary]:
        return [rank.summary for rank in self.observed]

    @property
    def compute_dtype(self) -> str:
        return max((rank.compute_dtype for rank in self.observed), key=epsilon)

    @cached_property
    def steps(self) -> list[list[records.Step]]:
        """The steps by rank. Samples are left out where a lower rank had the same, as under tensor parallelism."""
        steps = super().steps
        batches = [[step[rank].samples for step in steps] for rank in range(len(self.folders))]
        repeats = {rank for rank, own in enumerate(batches) if batches.index(own) != rank}
        return [
            [replace(own, samples=[]) if rank in repeats else own for rank, own in enumerate(step)] for step in steps
        ]

    @property
    def has_loss(self) -> bool:
        """Whether every rank began a backward from a scalar."""
        return all(rank.micro_steps for rank in self.observed)

    @cached_property
    def losses(self) -> list[float]:
        if not self.has_loss:
            raise Inconclusive(f"{self.name} was not seen to call backward on a loss on every rank")
        return [self.loss_factor * sum(rank.loss for rank in step) / len(step) for step in self.steps]

    def _read_history(self) -> History:
        by_step = (
            [self._sketches(folder, step) for folder in self.folders] for step in range(self.observed[0].steps + 1)
        )
        rows = [row for step, ranks in enumerate(by_step) for row in history_rows(step, ranks)]
        sketches = np.array([sketch for _, sketch in rows], np.float32).reshape(-1, records.BUCKETS)
        return History([entry for entry, _ in rows], sketches)

    def _sketches(self, folder: Path, step: int) -> StepSketches:
        with self.parent.open_arrays(folder / records.STEP_SKETCHES.format(step)) as arrays:
            index = _SKETCH_INDEX.validate_json(arrays["index"].tobytes())
            sketches = arrays["sketches"].astype(np.float64).reshape(len(index), records.BUCKETS)
            return {
                (stage, name): ShardSketch(replica, elements, sketch if is_there else None)
                for (stage, name, replica, elements, is_there), sketch in zip(index, sketches, strict=True)
            }
