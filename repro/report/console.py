"""A console that prints text as it is, and in colour only where someone is looking and wants it.

Progress on standard error: a live line on a terminal, and plain lines in a log.
"""

import os
import signal
import time
from types import TracebackType
from typing import IO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

WIDTH = 110


class PlainConsole(Console):
    def __init__(self, file: IO[str] | None = None, stderr: bool = False) -> None:
        super().__init__(
            file=file,
            stderr=stderr,
            force_terminal=False if file else None,
            color_system=None if file or os.environ.get("NO_COLOR") else "auto",
            highlight=False,
            markup=False,
            emoji=False,
        )

    @property
    def report_width(self) -> int:
        return max(60, min(self.width, WIDTH)) if self.is_terminal else WIDTH


_LOG_SECONDS = 15


class _Console(PlainConsole):
    def on_broken_pipe(self) -> None:
        """Nobody reads the progress, which is no reason to leave ranks or containers behind."""
        self.quiet = True


class ProgressDisplay:
    """While it is open, a closed pipe or socket is an error that its writer handles, not the end of the program."""

    def __init__(self) -> None:
        self._console = _Console(stderr=True)
        columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        self._live = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = self._live.add_task("")
        self._last_line = time.monotonic()

    def __enter__(self) -> "ProgressDisplay":
        self._on_pipe = signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._console.is_interactive:
            self._live.stop()
        signal.signal(signal.SIGPIPE, self._on_pipe)

    def say(self, text: str) -> None:
        if text.startswith("Downloading") and self._console.is_interactive:
            self.status(text)
            return
        self._console.print(text, style="dim", soft_wrap=True)
        self._live.update(self._task, description="")
        self._last_line = time.monotonic()

    def status(self, text: str) -> None:
        self._live.update(self._task, description=text)
        if not self._console.is_interactive and time.monotonic() - self._last_line > _LOG_SECONDS:
            self.say(f"  {text}")
