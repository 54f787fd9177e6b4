"""Reads the records of one launch and of its passes.

Every record is read on first use. One that is missing or damaged raises `Inconclusive`, so that it can leave a check
undecided and can never make it pass. Only the snapshots and histories that were used last stay in memory.
"""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from repro.protocol import records
from repro.protocol.job import Job, PassName
from repro.protocol.shards import ShardSpec
from repro.results.array_file import ArrayFile, ReadValues
from repro.results.finding import Inconclusive
from repro.results.history import History, HistoryRow, in_execution_order
from repro.results.tensors import FullTensor, epsilon, reassemble, unpool

T = TypeVar("T")
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, RuntimeError)
"""What zipfile raises for a damaged archive. RuntimeError is for a header that asks for a feature that it lacks."""
_UNREADABLE = (OSError, ValueError, KeyError, IndexError, EOFError, ZeroDivisionError, *_BAD_ARCHIVE)

_HISTORIES_IN_MEMORY, _SNAPSHOTS_IN_MEMORY = 4, 32
"""One comparison reads three passes: those of the variant, the reference and the calibration."""

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class LaunchRecords:
    """The records of one launch, which is one start of all ranks. `passes` has those of each training in it."""

    def __init__(self, name: str, folder: Path) -> None:
        """Take the launch's folder, and the name by which messages refer to it."""
        self.name, self.folder = name, folder
        self.passes = {role: PassRecords(self, role) for role in get_args(PassName)}
        self.main = self.passes["main"]
        self._layouts: dict[ShardSpec | None, dict[int, ShardSpec]] = {}

    def read(self, kind: type[T], path: Path) -> T:
        """Read a JSON file as an instance of `kind`."""
        try:
            value: T = _adapter(kind).validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise self.damaged(path) from None
        return value

    def read_optional(self, kind: type[T], path: Path) -> T | None:
        """Read a JSON file as an instance of `kind`, or return None if there is no such file."""
        return self.read(kind, path) if path.exists() else None

    def read_lines(self, kind: type[T], path: Path) -> list[T]:
        """Read the complete lines of a JSON Lines file. A rank may have been killed while it wrote the last one."""
        try:
            lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
            return [_adapter(kind).validate_json(line) for line in lines]
        except (OSError, ValidationError):
            raise self.damaged(path) from None

    @contextmanager
    def open_arrays(self, path: Path) -> Iterator[Any]:
        """Open an .npz file. An error in the block is taken to mean that the file is damaged."""
        try:
            with path.open("rb") as file:
                yield np.load(file, allow_pickle=False)
        except _UNREADABLE:
            raise self.damaged(path) from None

    def with_shared_layout(self, entry: records.AggregatedTensor) -> records.AggregatedTensor:
        """Return the entry with the shard specs of an earlier snapshot in place of its own, if the two are equal.

        Most snapshots shard a tensor alike. On hundreds of ranks, a copy of the specs for each would take gigabytes.
        """
        known = self._layouts.setdefault(next(iter(entry.pieces.values()), None), entry.pieces)
        return replace(entry, pieces=known) if known == entry.pieces else entry

    def damaged(self, path: Path) -> Inconclusive:
        """Return the exception to raise for a record that cannot be read."""
        state = "damaged" if path.exists() else "missing"
        return Inconclusive(f"the record {path.relative_to(self.folder.parent)} of {self.name} is {state}")

    @cached_property
    def job(self) -> Job:
        """What the ranks were asked to do."""
        if self.launch.ended == "not_started" and not (self.folder / records.JOB).exists():
            raise Inconclusive(f"{self.name} did not start: {self.launch.reason}")
        return self.read(Job, self.folder / records.JOB)

    @cached_property
    def launch(self) -> records.LaunchRecord:
        """How the launch ended. If the host never wrote that down, it was interrupted."""
        record = self.read_optional(records.LaunchRecord, self.folder / records.LAUNCH)
        return record or records.LaunchRecord("interrupted")

    @property
    def exited_cleanly(self) -> bool:
        """Whether the launch ended by itself, with exit code 0."""
        return self.launch.ended == "exited" and self.launch.code == 0

    @cached_property
    def rank_folders(self) -> list[Path]:
        """The folder of each rank that has a process."""
        return [records.rank_folder(self.folder, rank) for rank in range(self.job.processes)]

    @cached_property
    def environment(self) -> records.RankEnvironment:
        """The packages and the device that rank 0 had."""
        return self.read(records.RankEnvironment, self.rank_folders[0] / records.ENVIRONMENT)


class PassRecords:
    """The records of one pass, which is one training from step 1 within the launch `parent`."""

    def __init__(self, parent: LaunchRecords, role: PassName) -> None:
        self.parent, self.role = parent, role
        self.name = "a plain run in a higher precision" if role.endswith("precise") else parent.name

    @property
    def job(self) -> Job:
        """What the ranks were asked to do."""
        return self.parent.job

    @cached_property
    def finished(self) -> bool:
        """Whether every rank trained to the end of this pass."""
        return (self.parent.folder / records.JOB).exists() and all(
            (folder / self.role / records.SUMMARY).exists() for folder in self.parent.rank_folders
        )

    @cached_property
    def folders(self) -> list[Path]:
        """Each rank's folder for this pass. Like all that is read from them, it is inconclusive unless `finished`."""
        if not self.finished:
            raise Inconclusive(f"{self.name} did not finish")
        return [folder / self.role for folder in self.parent.rank_folders]

    def by_rank(self, kind: type[T], name: str) -> list[T]:
        """Read the JSON file of that name from every rank's folder."""
        return [self.parent.read(kind, folder / name) for folder in self.folders]

    @cached_property
    def summaries(self) -> list[records.PassSummary]:
        """What each rank wrote when it had finished the pass."""
        return self.by_rank(records.PassSummary, records.SUMMARY)

    @cached_property
    def steps(self) -> list[list[records.Step]]:
        """The loss, the samples and the duration of each step on each rank, as `steps[step - 1][rank]`."""
        by_rank = []
        for folder in self.folders:
            by_rank.append(self.parent.read_lines(records.Step, folder / records.STEPS))
            if [record.step for record in by_rank[-1]] != list(self.job.steps_to_take):
                raise self.parent.damaged(folder / records.STEPS)
        return [list(step) for step in zip(*by_rank, strict=True)]

    @cached_property
    def losses(self) -> list[float]:
        """The loss of each step's global batch."""
        return [sum(rank.loss for rank in step) / len(step) for step in self.steps]

    @property
    def draw_checksum(self) -> int:
        """A number that differs between two passes if they took other amounts of random numbers, on whichever ranks."""
        return sum(summary.draw_checksum for summary in self.summaries)

    @cached_property
    def dtype(self) -> str:
        """The dtype that the job asked for, or else that of the model's least precise parameter."""
        dtypes = [tensor.first.dtype for tensor in self.snapshot("start").values()]
        return self.job.model.dtype or max(sorted(dtypes), key=epsilon, default="float32")

    @property
    def compute_dtype(self) -> str:
        """The least precise dtype among those of the weights and of the job's mixed precision."""
        return max([self.dtype, *self.job.mixed_precision.dtypes], key=epsilon)

    @property
    @lru_cache(_HISTORIES_IN_MEMORY)  # noqa: B019
    def history(self) -> History:
        """The sketches of every step. The history is empty if the job kept none."""
        return self._read_history()

    def _read_history(self) -> History:
        path, output_modules = self.folders[0] / records.HISTORY, self.job.model.family.output_modules
        if not self.job.history_rows:
            return History([], np.zeros((0, records.BUCKETS)), output_modules)
        with self.parent.open_arrays(path) as arrays:
            entries = _adapter(list[records.HistoryEntry]).validate_json(arrays["index"].tobytes())
            return History(entries, arrays["sketches"], output_modules)

    def timeline(self) -> Iterator[tuple[int, records.Stage, list[HistoryRow]]]:
        """Yield each step and stage of the history with its rows, all in the order in which they were computed."""
        if not self.history.steps:
            raise Inconclusive(f"the records of {self.name} have no history")
        stages: tuple[records.Stage, ...] = ("forward", "gradients", "update")
        for step in range(self.history.steps + 1):
            for stage in stages if step else stages[-1:]:
                rows = self.history.at(step, stage)
                names = rows if stage == "forward" else in_execution_order(rows, stage, [self.history])
                yield step, stage, [rows[name] for name in names]

    @lru_cache(_SNAPSHOTS_IN_MEMORY)  # noqa: B019
    def snapshot(self, name: records.Snapshot) -> dict[str, FullTensor]:
        """Return the tensors of a snapshot by name, each put together from the shards of all ranks."""
        pooled = self.folders[0] / f"{name}{records.POOLED}"
        if self.job.pooled_samples or pooled.exists():
            return self._read_aggregated(name, pooled)
        return reassemble([self._read_shards(folder, name) for folder in self.folders])

    def _read_aggregated(self, name: records.Snapshot, path: Path) -> dict[str, FullTensor]:
        """Read a snapshot of samples and sketches, which rank 0 wrote for all ranks."""
        with self.parent.open_arrays(path) as arrays:
            index = _adapter(list[records.AggregatedTensor]).validate_json(arrays["index"].tobytes())
            return unpool(name, list(map(self.parent.with_shared_layout, index)), ArrayFile(path), arrays["sketches"])

    def _read_shards(self, folder: Path, name: str) -> list[tuple[ShardSpec, ReadValues]]:
        """Read one rank's part of a snapshot, as the spec and the values of each shard."""
        shards = self.parent.read(list[ShardSpec], folder / f"{name}.json")
        with self.parent.open_arrays(path := folder / f"{name}.npz"):
            values, sizes = ArrayFile(path), [len(shard.recorded) for shard in shards]
            if values.size != sum(sizes):
                raise ValueError("the values do not match their shards")
        return list(zip(shards, map(values.part, accumulate(sizes, initial=0), sizes), strict=True))
