"""One run, from its plan to its stored verdict."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from repro.run.folder import RunResult
    from repro.run.plan import Plan

INTERRUPTED = 130


def run_case(plan: "Plan", folder: Path) -> "RunResult":
    from repro.report.console import ProgressDisplay
    from repro.report.formats import write_reports, write_verdict
    from repro.run import folder as layout
    from repro.run.prepare import execute

    try:
        with ProgressDisplay() as display:
            display.say(f"Running {plan.loaded.name} at scale {plan.scale}, into {folder}")
            execute(plan, folder, display)
    except KeyboardInterrupt:
        print(f"Interrupted. The records so far are in {folder}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    judged = None
    with sparing_the_verdict():
        judged = layout.judge_folder(folder, detailed=True)
    if judged is None:
        write_verdict(judged := layout.judge_folder(folder), folder)
        return judged
    write_verdict(judged, folder)
    with sparing_the_verdict():
        write_reports(judged, folder)
    return judged


@contextmanager
def sparing_the_verdict() -> Iterator[None]:
    """Around work that only reports need."""
    try:
        yield
    except Exception as error:
        print(f"repro: not every report was written: {error!r}; `repro report` tries again", file=sys.stderr)
