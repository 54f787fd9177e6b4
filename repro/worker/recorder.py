"""One rank's records, written as they happen."""

from __future__ import annotations

import faulthandler
import os
import time
import traceback
from pathlib import Path

from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.protocol.job import PassName
from repro.worker.unsupported import Unsupported


class Recorder:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.role: PassName = "main"

    @property
    def pass_folder(self) -> Path:
        return self.folder / self.role

    def keep_stacks(self) -> None:
        """At a fatal signal, and when the host asks."""
        stack = os.open(self.folder / records.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.enable(stack, all_threads=True)
        faulthandler.register(records.STACK_SIGNAL, stack, all_threads=True)

    def enter(self, phase: records.Phase, step: int | None = None) -> None:
        append_json(self.folder / records.EVENTS, records.Event(time.time(), os.getpid(), self.role, phase, step))

    def step(self, step: records.Step) -> None:
        append_json(self.pass_folder / records.STEPS, step)

    def finish(self) -> None:
        write_json(self.folder / records.OUTCOME, records.Outcome(time.time()))

    def fail(self, error: BaseException) -> None:
        """Returns once the peers have had time to fail on their own."""
        unsupported = isinstance(error, Unsupported)
        outcome = records.Outcome(
            time=time.time(),
            error=str(error) if unsupported else f"{type(error).__name__}: {error}",
            traceback="".join(traceback.format_exception(error)),
            unsupported=unsupported,
        )
        write_json(self.folder / records.OUTCOME, outcome)
        traceback.print_exception(error)
        time.sleep(records.LINGER_SECONDS)
