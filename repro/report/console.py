"""A console that prints text as it is, and in colour only where someone is looking and wants it."""

import os
from typing import IO

from rich.console import Console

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
