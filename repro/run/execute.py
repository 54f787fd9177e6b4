"""Carries out a plan, leaving its records in a run folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from repro.base.errors import BadInput, CannotRun
from repro.base.text import count
from repro.contract import records
from repro.contract.files import write_json, write_text
from repro.contract.job import FORMAT
from repro.launch.local import launch_local
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.plan import Plan, Planned
from repro.run.software import Software
from repro.stack.uv import Progress


class Display(Protocol):
    def say(self, text: str) -> None:
        """A step of the run that is worth a line."""

    def status(self, text: str) -> None:
        """What is happening now; the next call replaces it."""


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
    for each in plan.variants:
        if each.obstacle is None:
            _launch(plan, each, folder / layout.VARIANTS / each.variant.name, display)


def _prepare(plan: Plan, step: Callable[[Software, Progress], None], progress: Progress) -> None:
    for each in plan.variants:
        if each.obstacle is None:
            try:
                step(each.software, progress)
            except CannotRun as error:
                each.obstacle = str(error)
            plan.refresh()


def _store(plan: Plan, folder: Path) -> None:
    layout.write_run(folder, layout.Run(FORMAT, plan.question(), describe(plan)))
    for each in plan.variants:
        own = folder / layout.VARIANTS / each.variant.name
        if each.software.lock:
            write_text(own / layout.LOCK, each.software.lock.text)
        if each.obstacle:
            write_json(own / records.LAUNCH, records.Launch("not_started", each.obstacle))


def _launch(plan: Plan, planned: Planned, folder: Path, display: Display) -> None:
    job, name, interpreter = plan.job(planned), planned.variant.name, planned.software.interpreter
    assert interpreter is not None, "installed, or it would have an obstacle"

    def show(event: records.Event) -> None:
        step = f"step {event.step} of {job.training.steps}, " if event.step else ""
        display.status(f"{name}{', control' * (event.role == 'control')}: {step}{event.phase}")

    display.say(f"Training {name} on {count(job.ranks, 'rank')}")
    display.status(f"{name}: import")
    launch_local(job, folder, interpreter, planned.variant.env, plan.loaded.case.timeout, show)
