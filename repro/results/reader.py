"""Reads one variant's records. What is missing or damaged makes a check undecided, and never makes it pass."""

import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from repro.protocol import records
from repro.protocol.job import Job, PassName
from repro.results.finding import Inconclusive
from repro.results.history import History
from repro.results.tensors import FullTensor, epsilon, reassemble, unpool

T = TypeVar("T")
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, RuntimeError)  # The last for a header that asks for what zipfile lacks.
_UNREADABLE = (OSError, ValueError, KeyError, IndexError, EOFError, ZeroDivisionError, *_BAD_ARCHIVE)


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class LaunchRecords:
    """The records of one launch."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.passes = {role: PassRecords(self, role) for role in get_args(PassName)}
        self._layouts: dict[records.ShardSpec | None, dict[int, records.ShardSpec]] = {}

    def read(self, kind: type[T], path: Path) -> T:
        try:
            value: T = _adapter(kind).validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise self.damaged(path) from None
        return value

    def read_optional(self, kind: type[T], path: Path) -> T | None:
        return self.read(kind, path) if path.exists() else None

    def read_lines(self, kind: type[T], path: Path) -> list[T]:
        """The whole lines: a rank may have been killed in the middle of its last."""
        try:
            lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
            return [_adapter(kind).validate_json(line) for line in lines]
        except (OSError, ValidationError):
            raise self.damaged(path) from None

    def sharing_pieces(self, entry: records.AggregatedTensor) -> records.AggregatedTensor:
        """Most snapshots list a tensor's pieces alike. On hundreds of ranks, a copy for each would take gigabytes."""
        known = self._layouts.setdefault(next(iter(entry.pieces.values()), None), entry.pieces)
        return replace(entry, pieces=known) if known == entry.pieces else entry

    def damaged(self, path: Path) -> Inconclusive:
        state = "damaged" if path.exists() else "missing"
        return Inconclusive(f"the record {path.relative_to(self.folder.parent)} of {self.name} is {state}")

    @cached_property
    def job(self) -> Job:
        return self.read(Job, self.folder / records.JOB)

    @cached_property
    def launch(self) -> records.LaunchRecord:
        found = self.read_optional(records.LaunchRecord, self.folder / records.LAUNCH)
        return found or records.LaunchRecord("interrupted")

    @cached_property
    def rank_folders(self) -> list[Path]:
        return [records.rank_folder(self.folder, rank) for rank in range(self.job.processes)]

    @cached_property
    def environment(self) -> records.RankEnvironment:
        return self.read(records.RankEnvironment, self.rank_folders[0] / records.ENVIRONMENT)


class PassRecords:
    """The records of one pass."""

    def __init__(self, launched: LaunchRecords, role: PassName) -> None:
        self.launched, self.role = launched, role
        self.name = "a plain run in a higher precision" if role.endswith("precise") else launched.name
        self._snapshots: dict[str, dict[str, FullTensor]] = {}

    @property
    def job(self) -> Job:
        return self.launched.job

    @cached_property
    def finished(self) -> bool:
        return (self.launched.folder / records.JOB).exists() and all(
            (folder / self.role / records.SUMMARY).exists() for folder in self.launched.rank_folders
        )

    @cached_property
    def folders(self) -> list[Path]:
        if not self.finished:
            raise Inconclusive(f"{self.name} did not finish")
        return [folder / self.role for folder in self.launched.rank_folders]

    def by_rank(self, kind: type[T], name: str) -> list[T]:
        return [self.launched.read(kind, folder / name) for folder in self.folders]

    @cached_property
    def summaries(self) -> list[records.PassSummary]:
        return self.by_rank(records.PassSummary, records.SUMMARY)

    @cached_property
    def steps(self) -> list[list[records.Step]]:
        """By step, then by rank."""
        by_rank = []
        for folder in self.folders:
            by_rank.append(self.launched.read_lines(records.Step, folder / records.STEPS))
            if [each.step for each in by_rank[-1]] != list(range(1, self.job.training.steps + 1)):
                raise self.launched.damaged(folder / records.STEPS)
        return [list(step) for step in zip(*by_rank, strict=True)]

    @cached_property
    def losses(self) -> list[float]:
        """The loss of each step's global batch."""
        return [sum(each.loss for each in step) / len(step) for step in self.steps]

    @cached_property
    def dtype(self) -> str:
        """That of its coarsest parameter."""
        dtypes = [each.first.dtype for each in self.snapshot("start").values()]
        return self.job.model.dtype or max(sorted(dtypes), key=epsilon, default="float32")

    @cached_property
    def history(self) -> History:
        """Empty in a job that kept none."""
        path = self.folders[0] / records.HISTORY
        if not self.job.history_rows:
            return History([], np.zeros((0, records.BUCKETS)))
        try:
            with path.open("rb") as file:
                arrays = np.load(file, allow_pickle=False)
                return History(
                    _adapter(list[records.HistoryEntry]).validate_json(arrays["index"].tobytes()), arrays["sketches"]
                )
        except _UNREADABLE:
            raise self.launched.damaged(path) from None

    def snapshot(self, name: records.Snapshot) -> dict[str, FullTensor]:
        if name not in self._snapshots and self.job.pooled_samples:
            self._snapshots[name] = self._pooled(name)
        elif name not in self._snapshots:
            self._snapshots[name] = reassemble([self._pieces(folder, name) for folder in self.folders])
        return self._snapshots[name]

    def _pooled(self, name: records.Snapshot) -> dict[str, FullTensor]:
        path = self.folders[0] / f"{name}{records.POOLED}"
        try:
            with path.open("rb") as file:
                arrays = np.load(file, allow_pickle=False)
                index = _adapter(list[records.AggregatedTensor]).validate_json(arrays["index"].tobytes())
                return unpool(
                    name, list(map(self.launched.sharing_pieces, index)), arrays["values"], arrays["sketches"]
                )
        except _UNREADABLE:
            raise self.launched.damaged(path) from None

    def _pieces(self, folder: Path, name: str) -> list[tuple[records.ShardSpec, Any]]:
        pieces = self.launched.read(list[records.ShardSpec], folder / f"{name}.json")
        path = folder / f"{name}.npz"
        try:
            with path.open("rb") as file:
                values = np.load(file, allow_pickle=False)["values"]
            sizes = [len(piece.recorded) for piece in pieces]
        except _UNREADABLE:
            raise self.launched.damaged(path) from None
        if values.shape != (sum(sizes),):
            raise self.launched.damaged(path)
        return list(zip(pieces, np.split(values, np.cumsum(sizes, dtype=np.int64))[:-1], strict=True))
