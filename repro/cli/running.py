"""One run, from its plan to its stored verdict."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from repro.run.folder import Judged
    from repro.run.plan import Plan

INTERRUPTED = 130


def carry_out(plan: "Plan", folder: Path) -> "Judged":
    from repro.contract.files import write_json, write_text
    from repro.report.progress import ProgressDisplay
    from repro.report.terminal import report_text
    from repro.run import folder as layout
    from repro.run.execute import execute

    try:
        with ProgressDisplay() as display:
            display.say(f"Running {plan.loaded.name} at scale {plan.scale}, into {folder}")
            execute(plan, folder, display)
    except KeyboardInterrupt:
        print(f"Interrupted. The records so far are in {folder}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    judged = layout.judge_folder(folder)
    write_json(folder / layout.VERDICT, judged.verdict)
    write_text(folder / layout.REPORT, report_text(judged, "repro"))
    return judged
