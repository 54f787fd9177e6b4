"""The stages of a run before its launches. Each takes a plan and returns one that knows more.

A variant that a stage cannot prepare gets a skip reason, and the other variants go on.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from repro.case.source import copies_folder
from repro.launch.base import launcher_of
from repro.models.base import ask_worker, sizing_of
from repro.protocol import records
from repro.protocol.io import write_json, write_text
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.images import ask_worker_in_image, ensure_image, require_reachable_image
from repro.run.plan import Plan, VariantPlan
from repro.run.resolved_stack import ResolvedStack
from repro.stack.uv import Progress
from repro.utils.errors import CannotRun


def save_case(plan: Plan, folder: Path) -> None:
    """Copy the case and its files into the run folder."""
    write_text(folder / layout.CASE, plan.loaded.document.text)
    for name, text in plan.loaded.files.items():
        write_text(copies_folder(folder / layout.CASE) / name, text)


def save_plan(plan: Plan, folder: Path) -> None:
    """Write `run.json`, the locks and the records of skipped launches, so that the folder can be judged as it is."""
    layout.write_run_file(folder, plan.run_spec(), describe(plan), plan.options)
    for planned in plan.variants:
        if lock := planned.resolved_stack.lock:
            write_text(folder / layout.RECORDS / planned.variant.label / layout.LOCK, lock.text)
    for planned, launch in plan.launches:
        if planned.skip_reason:
            path = folder / layout.RECORDS / planned.variant.label / launch.name / records.LAUNCH
            write_json(path, records.LaunchRecord("not_started", planned.skip_reason))


def check_site(plan: Plan, progress: Progress) -> Plan:
    """Skip every variant if the site's launcher cannot be used. Hosts that the run does not need are not asked."""
    require_reachable_image(plan.site)
    site = plan.site.model_copy(update={"hosts": plan.site.hosts[: plan.most_nodes]})
    reason = None if plan.skip_reason else launcher_of(site).unavailable(site)
    return plan.skipping(reason) if reason else plan


def resolve_stacks(plan: Plan, progress: Progress) -> Plan:
    """Lock every stack. This comes before any is installed, since a lock may show that a download would be useless."""
    return _for_each_variant(plan, lambda planned: planned.resolved_stack.resolved(progress))


def install_stacks(plan: Plan, progress: Progress) -> Plan:
    """Install every stack into a virtual environment or an image."""
    if plan.site.in_containers:
        return _for_each_variant(plan, lambda planned: ensure_image(plan, planned.resolved_stack, progress))
    return _for_each_variant(plan, lambda planned: planned.resolved_stack.installed_in_venv(progress))


def size_models(plan: Plan, progress: Progress) -> Plan:
    """Ask the installed stacks for the sizes of any model that the host does not know yet."""

    def learn_sizes(planned: VariantPlan) -> ResolvedStack:
        stack, sizing = planned.resolved_stack, sizing_of(planned.variant)
        if sizing and planned.model is None:
            progress(f"Reading the sizes of {planned.variant.source.name} from the installed stack")
            if stack.interpreter:
                sizing.learn_sizes(stack.versions, partial(ask_worker, stack.interpreter))
            else:
                sizing.learn_sizes(stack.versions, ask_worker_in_image(plan, stack))
            if sizing.load(planned.variant, stack.versions) is None:  # It must not run at full size unasked.
                raise CannotRun(f"the installed stack did not tell the sizes of {planned.variant.source.name}")
        return stack

    return _for_each_variant(plan, learn_sizes)


def _for_each_variant(plan: Plan, step: Callable[[VariantPlan], ResolvedStack]) -> Plan:
    """Take one step for the stack of each variant that can still run. If it fails, skip all variants of that stack."""
    for index in range(len(plan.variants)):  # The plan is replaced on the way, so its variants are looked up afresh.
        planned = plan.variants[index]
        if planned.skip_reason is None:
            try:
                plan = plan.with_stack(step(planned))
            except CannotRun as error:
                plan = plan.skipping(str(error), partial(_runs_on, planned.resolved_stack))
            plan = plan.rechecked()
    return plan


def _runs_on(stack: ResolvedStack, planned: VariantPlan) -> bool:
    return planned.resolved_stack.is_same(stack)
