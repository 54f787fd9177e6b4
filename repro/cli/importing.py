"""`repro import`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from repro.utils.errors import BadInput

File = Annotated[
    str, typer.Argument(metavar="FILE", help="The report's text, or `gh issue view --json`'s; - for stdin.")
]
Day = Annotated[datetime | None, typer.Option("--date", metavar="DAY", formats=["%Y-%m-%d"], help="The report's date.")]


def import_report(file: File, day: Day = None) -> None:
    """Print a draft case for a bug report. Runs nothing, and uses no network."""
    from repro.importer.draft import NO_COMMAND, draft_of, draft_text
    from repro.importer.release_index import load_release_index
    from repro.importer.report import MOST_BYTES, read_report
    from repro.utils.yaml_file import read_bytes

    name = "standard input" if file == "-" else file
    raw = sys.stdin.buffer.read(MOST_BYTES + 1) if file == "-" else read_bytes(Path(file), MOST_BYTES)
    draft = draft_of(read_report(raw, name), day.date() if day else None, load_release_index())
    sys.stdout.buffer.write(draft_text(draft).encode())  # A case is UTF-8, whatever the locale.
    sys.stdout.flush()
    for question in draft.questions:
        print(f"{name}: open question: {question}", file=sys.stderr)
    if not draft.runnable:
        raise BadInput(f"{name}: {NO_COMMAND}; what was printed is a skeleton for a workload")
