"""Carries out a plan, leaving its records in a run folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from repro.case.source import copies_folder
from repro.launch.table import launcher_of
from repro.protocol import records
from repro.protocol.io import write_json, write_text
from repro.protocol.job import FORMAT
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.images import ensure_image, require_reachable_image
from repro.run.plan import Plan
from repro.run.resolved_stack import ResolvedStack
from repro.run.scheduler import Display, Queue
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun


def execute(plan: Plan, folder: Path, display: Display) -> None:
    """From its first line on, the folder can be judged, wherever the run stops."""
    write_text(folder / layout.CASE, plan.loaded.document.text)
    for name, text in plan.loaded.files.items():
        write_text(copies_folder(folder / layout.CASE) / name, text)
    _store(plan, folder)
    install = partial(ensure_image, plan) if plan.site.in_containers else ResolvedStack.install
    try:
        _check_site(plan)
        # Every variant is resolved before any is installed: a lock may show that the download is of no use.
        for step in (ResolvedStack.resolve, install):
            _prepare(plan, step, display.say)
            _store(plan, folder)
    except BadInput as error:
        for each in plan.variants:
            each.skip_reason = str(error)
        _store(plan, folder)
        raise
    try:
        Queue(plan, folder / layout.RECORDS, display).run()
    finally:
        _describe(plan, folder)  # Only the nodes may have seen what their image holds.


def _check_site(plan: Plan) -> None:
    require_reachable_image(plan.site)
    used = plan.site.model_copy(update={"hosts": plan.site.hosts[: plan.most_nodes]})
    if any(each.skip_reason is None for each in plan.variants) and (reason := launcher_of(used).unavailable(used)):
        for each in plan.variants:
            each.skip_reason = each.skip_reason or reason


def _prepare(plan: Plan, step: Callable[[ResolvedStack, Progress], None], progress: Progress) -> None:
    for each in plan.variants:
        if each.skip_reason is None:
            try:
                step(each.resolved_stack, progress)
            except CannotRun as error:
                for other in plan.variants:
                    if other.resolved_stack is each.resolved_stack:
                        other.skip_reason = other.skip_reason or str(error)
            plan.refresh()


def _describe(plan: Plan, folder: Path) -> None:
    layout.write_run(folder, layout.RunFile(FORMAT, plan.question(), describe(plan)))
    for each in plan.variants:
        if each.resolved_stack.lock:
            write_text(folder / layout.RECORDS / each.variant.label / layout.LOCK, each.resolved_stack.lock.text)


def _store(plan: Plan, folder: Path) -> None:
    _describe(plan, folder)
    for each in plan.variants:
        own = folder / layout.RECORDS / each.variant.label
        for launch in each.launches if each.skip_reason else ():
            write_json(own / launch.name / records.LAUNCH, records.LaunchRecord("not_started", each.skip_reason or ""))
