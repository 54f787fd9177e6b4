"""Writes down what a rank runs on, which phase it is in and how it ended. This module does not import torch."""

import faulthandler
import os
import platform
import time
import traceback
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from repro.protocol import records
from repro.protocol.io import append_json, recorded_variables, write_json
from repro.protocol.job import PassName

_KEPT_CHARACTERS = 50_000


class Unsupported(Exception):
    """The stack or the machine lacks something that the job needs. The host never takes this for the reported bug."""


def describe_error(error: BaseException) -> str:
    """Return the one-line form of an error for a record."""
    text = "<the error has no text>"
    with suppress(Exception):  # An exception of the user's may fail in its own `__str__`.
        text = _shortened(str(error))
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"


def _shortened(text: str) -> str:
    """Return the text, or only its two ends if it is too long for a record."""
    return text if len(text) <= 2 * _KEPT_CHARACTERS else f"{text[:_KEPT_CHARACTERS]}\n...\n{text[-_KEPT_CHARACTERS:]}"


class RankLog:
    """The folder of one rank. Every record is written at once, so that a rank that dies leaves its progress behind."""

    def __init__(self, launch_folder: Path, rank: int) -> None:
        self.folder = records.rank_folder(launch_folder, rank)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pass_name: PassName = "main"

    @property
    def pass_folder(self) -> Path:
        """The folder for the records of the current pass."""
        return self.folder / self.pass_name

    def enable_stack_dumps(self) -> None:
        """Write every thread's Python stack at a fatal signal, and when the host asks a stalled rank for it."""
        stack_file = os.open(self.folder / records.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.enable(stack_file, all_threads=True)
        faulthandler.register(records.STACK_SIGNAL, stack_file, all_threads=True)

    def write_environment(
        self, gpu: str | None = None, total: int | None = None, taken: int | None = None, index: int | None = None
    ) -> None:
        """Record the software and the device, which is the CPU unless a GPU's name and memory are given.

        To keep the records small, only rank 0 lists the packages, and only each node's first rank its variables.
        """
        variables = recorded_variables(os.environ) if os.environ["LOCAL_RANK"] == "0" else {}
        installed = list(distributions()) if os.environ["RANK"] == "0" else []
        # The list is reversed so that, of two copies of a package, the one that is imported wins.
        versions = {str(package.metadata["Name"]): package.version for package in reversed(installed)}
        packages, device = dict(sorted(versions.items())), gpu or f"{platform.machine()} CPU"
        python = platform.python_version()
        environment = records.RankEnvironment(python, packages, device, total, taken, variables, index)
        write_json(self.folder / records.ENVIRONMENT, environment)

    def enter(self, phase: records.Phase, step: int | None = None) -> None:
        """Record that a phase begins. A failure in the phase `record` is the worker's own, and not the variant's."""
        append_json(self.folder / records.EVENTS, records.Event(time.time(), os.getpid(), self.pass_name, phase, step))

    def write_step(self, step: records.Step) -> None:
        """Record a finished training step."""
        append_json(self.pass_folder / records.STEPS, step)

    def finish_pass(self, summary: records.PassSummary | None = None) -> None:
        """Record that the current pass has finished, with an empty summary unless one is given."""
        write_json(self.pass_folder / records.SUMMARY, summary or records.PassSummary([], 0, []))

    def finish(self) -> None:
        """Record that every pass has finished."""
        write_json(self.folder / records.OUTCOME, records.Outcome(time.time()))

    def fail(self, error: BaseException) -> None:
        """Record an error, then wait with the connections open so that peers can only fail for their own reasons."""
        stack = _shortened("".join(traceback.format_exception(error)))
        outcome = records.Outcome(time.time(), describe_error(error), stack, isinstance(error, Unsupported))
        write_json(self.folder / records.OUTCOME, outcome)
        traceback.print_exception(error)
        time.sleep(records.LINGER_SECONDS)
