"""Prints to the terminal or a log: a console that never interprets text, and the progress display."""

import os
import signal
import time
from typing import IO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

WIDTH = 110
_SECONDS_BETWEEN_LOG_LINES = 15


class PlainConsole(Console):
    """A console that prints text as it is, and uses colour only on a terminal whose user has not set NO_COLOR."""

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
        """The number of columns at which a report is wrapped."""
        return max(60, min(self.width, WIDTH)) if self.is_terminal else WIDTH


class _ProgressConsole(PlainConsole):
    def on_broken_pipe(self) -> None:
        """Stop printing instead of exiting, which would leave ranks or containers behind."""
        self.quiet = True


class ProgressDisplay:
    """Shows progress on standard error: a live line on a terminal, and plain lines in a log.

    While it is open, SIGPIPE is ignored, so a closed pipe or socket is an error that its writer handles, and does not
    end the program.
    """

    def __init__(self) -> None:
        self._console = _ProgressConsole(stderr=True)
        columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        self._live = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = self._live.add_task("")
        self._last_line_time = time.monotonic()

    def __enter__(self) -> "ProgressDisplay":
        self._sigpipe_handler = signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._live.stop()
        signal.signal(signal.SIGPIPE, self._sigpipe_handler)

    def say(self, text: str) -> None:
        """Print a line that stays. On a terminal, news of a download only replaces the live line."""
        if text.startswith("Downloading") and self._console.is_interactive:
            self.status(text)
            return
        self._console.print(text, style="dim", soft_wrap=True)
        self._live.update(self._task, description="")
        self._last_line_time = time.monotonic()

    def status(self, text: str) -> None:
        """Replace the live line. A log gets the text only if nothing has been printed for a while."""
        self._live.update(self._task, description=text)
        if not self._console.is_interactive and time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LOG_LINES:
            self.say(f"  {text}")
