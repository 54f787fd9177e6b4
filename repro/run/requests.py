"""A planned launch as a launcher is asked for it, and what that launcher would run."""

from collections.abc import Iterator
from pathlib import Path

from repro.launch.base import InImage, LaunchRequest
from repro.launch.table import launcher_of
from repro.run.folder import RECORDS
from repro.run.images import planned_image
from repro.run.jobs import Launch
from repro.run.plan import Plan, VariantPlan
from repro.stack.interpreter import Interpreter
from repro.stack.uv import Progress
from repro.stack.venv import venv_python


def request_for(
    plan: Plan, planned: VariantPlan, launch: Launch, folder: Path, stack: Interpreter | InImage
) -> LaunchRequest:
    """`folder` has the run's records."""
    return LaunchRequest(
        job=launch.job,
        folder=folder / planned.variant.label / launch.name,
        nodes=plan.nodes_of(planned, launch),
        stack=stack,
        env=plan.site.env | planned.variant.env,
        timeout=plan.loaded.case.timeout,
        site=plan.site,
        gpus=plan.machine.gpu_ids,
    )


def dry_run(plan: Plan, folder: Path, progress: Progress) -> Iterator[tuple[str, str | None, str | None]]:
    """Each launch's name, its commands, and why it cannot run. Resolves locks, but installs and starts nothing."""
    for each in plan.variants:
        if each.skip_reason is None:
            each.resolved_stack.resolve(progress)
    plan.refresh()
    for each in plan.variants:
        resolved_stack = each.resolved_stack
        for launch in each.launches:
            name = f"{each.variant.label}/{launch.name}"
            if each.skip_reason:
                yield name, None, each.skip_reason
                continue
            stack: Interpreter | InImage | None = resolved_stack.interpreter
            if plan.site.in_containers:
                stack = planned_image(plan, resolved_stack, progress)
            elif stack is None:
                assert resolved_stack.lock is not None, "resolved"
                stack = Interpreter(venv_python(resolved_stack.lock, resolved_stack.stack.spec.python), isolated=True)
            yield name, launcher_of(plan.site).commands(request_for(plan, each, launch, folder / RECORDS, stack)), None
