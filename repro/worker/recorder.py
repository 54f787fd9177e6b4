"""One rank's records, written as they happen."""

from __future__ import annotations

import os
import time
import traceback
from pathlib import Path

from repro.contract import records
from repro.contract.files import append_json, write_json
from repro.contract.job import Role
from repro.worker.unsupported import Unsupported


class Recorder:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.role: Role = "main"

    @property
    def pass_folder(self) -> Path:
        return self.folder / self.role

    def enter(self, phase: records.Phase, step: int | None = None) -> None:
        append_json(self.folder / records.EVENTS, records.Event(time.time(), os.getpid(), self.role, phase, step))

    def step(self, step: records.Step) -> None:
        append_json(self.pass_folder / records.STEPS, step)

    def finish(self) -> None:
        write_json(self.folder / records.OUTCOME, records.Outcome(time.time()))

    def fail(self, error: BaseException) -> None:
        unsupported = isinstance(error, Unsupported)
        outcome = records.Outcome(
            time=time.time(),
            error=str(error) if unsupported else f"{type(error).__name__}: {error}",
            traceback="".join(traceback.format_exception(error)),
            unsupported=unsupported,
        )
        write_json(self.folder / records.OUTCOME, outcome)
