"""Carries out a plan, leaving its records in a run folder."""

from collections.abc import Callable
from pathlib import Path

from repro.base.errors import BadInput, CannotRun
from repro.contract import records
from repro.contract.files import write_json, write_text
from repro.contract.job import FORMAT
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.plan import Plan
from repro.run.queue import Display, Queue
from repro.run.software import Software
from repro.stack.uv import Progress


def execute(plan: Plan, folder: Path, display: Display) -> None:
    """From its first line on, the folder can be judged, wherever the run stops."""
    write_text(folder / layout.CASE, plan.loaded.document.text)
    _store(plan, folder)
    try:
        # Every variant is resolved before any is installed: a lock may show that the download is of no use.
        for step in (Software.resolve, Software.install):
            _prepare(plan, step, display.say)
            _store(plan, folder)
    except BadInput as error:
        for each in plan.variants:
            each.obstacle = str(error)
        _store(plan, folder)
        raise
    Queue(plan, folder / layout.RECORDS, display).run()


def _prepare(plan: Plan, step: Callable[[Software, Progress], None], progress: Progress) -> None:
    for each in plan.variants:
        if each.obstacle is None:
            try:
                step(each.software, progress)
            except CannotRun as error:
                for other in plan.variants:
                    if other.software is each.software:
                        other.obstacle = other.obstacle or str(error)
            plan.refresh()


def _store(plan: Plan, folder: Path) -> None:
    layout.write_run(folder, layout.Run(FORMAT, plan.question(), describe(plan)))
    for each in plan.variants:
        own = folder / layout.RECORDS / each.variant.label
        if each.software.lock:
            write_text(own / layout.LOCK, each.software.lock.text)
        for launch in each.launches if each.obstacle else ():
            write_json(own / launch.name / records.LAUNCH, records.Launch("not_started", each.obstacle or ""))
