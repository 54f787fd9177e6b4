"""Reads what ranks have printed."""

import re
from pathlib import Path

from repro.protocol import records
from repro.results.reader import LaunchRecords

_KEPT_BYTES = 1 << 18
"""By default only the end of a rank's output or stack dump is read, since a rank may print without end."""
_SHOWN_RANKS, _SHOWN_LINES, _SHOWN_LINE_LENGTH = 4, 40, 500
_CHATTER = re.compile(r"\[Gloo\] Rank \d+ is connected to")
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]{0,2000}(\x07|\x1b\\))")


def without_terminal_codes(text: str) -> str:
    """Return the text without the escape sequences that set colours and titles."""
    return _TERMINAL_CODES.sub("", text)


def read_output(path: Path, most_bytes: int = _KEPT_BYTES) -> str:
    """Return the end of a file that a rank wrote, without terminal codes, or nothing if there is no such file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - most_bytes))
        return without_terminal_codes(file.read().decode(errors="replace"))


def shown_output(launch: LaunchRecords) -> dict[int, str]:
    """Return, by rank, the last lines that a script printed before any traceback, for the first few ranks."""
    texts: dict[int, str] = {}
    for rank, folder in enumerate(launch.rank_folders):
        text = read_output(folder / records.OUTPUT)
        outcome = launch.read_optional(records.Outcome, folder / records.OUTCOME)
        if outcome and outcome.traceback:  # The failure has that.
            text = re.split(r"(?m)^.*Traceback \(most recent call last\):$", text)[0]
        lines = [line[:_SHOWN_LINE_LENGTH] for line in text.strip("\n").splitlines() if not _CHATTER.match(line)]
        if lines and len(texts) < _SHOWN_RANKS:
            texts[rank] = "\n".join(lines if len(lines) <= _SHOWN_LINES else ["...", *lines[-_SHOWN_LINES:]])
    return texts
