"""Hands a plan's launches to the site's launcher, several at once where one cannot disturb another's figures."""

import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from repro.case.schema import Case
from repro.launch.base import InImage, LaunchRequest, launcher_of
from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.results.failures import first_failure
from repro.results.finding import Inconclusive
from repro.results.reader import LaunchRecords
from repro.results.run_spec import FLOAT32, MEMORY, RERUN, VALUES
from repro.results.script_records import ScriptRecords
from repro.run.folder import RECORDS
from repro.run.images import planned_image
from repro.run.jobs import Launch
from repro.run.plan import Plan, VariantPlan, claimed_variants
from repro.run.prepare import resolve_stacks, save_plan
from repro.stack.interpreter import InstalledStack, Interpreter
from repro.stack.uv import Progress
from repro.stack.venv import venv_python
from repro.utils.text import count
from repro.verdict.judge import examine, judge
from repro.verdict.status import candidates

_FALLBACK_DEPTHS = [2, 3, 4]
"""The layer counts from which memory is extrapolated if the whole model does not fit on a real GPU."""
_LIGHT_MODEL_BYTES = 50e6
_IMPORT_BYTES, _RANK_BYTES = 0.6e9, 0.3e9
"""Generous figures for the host memory of importing the stack, which forked ranks share, and of each light rank."""
_VIRTUAL_RANK_BYTES = 3e9
"""A generous figure for the host memory of a model of any size on the virtual GPU, with its compilers."""


class Display(Protocol):
    """Where a run shows its progress."""

    def say(self, text: str) -> None:
        """Print a line that stays."""

    def status(self, text: str) -> None:
        """Show what is happening now. The next call replaces it."""


def concurrency(plan: Plan) -> int:
    """Return how many launches may run at once.

    Unless `--jobs` says otherwise, that is two if all are light, so that one trains while the other imports or waits.
    A case that has shortened its timeout runs alone, since a neighbour could make it miss that.
    """
    if plan.options.jobs:
        return plan.options.jobs
    has_usual_timeout = plan.loaded.case.timeout >= Case.model_fields["timeout"].default
    on_this_cpu = plan.scale_spec.values_on_cpu and not plan.site.has_nodes
    all_light = len(plan.launches) > 1 and all(_is_light(plan, planned, launch) for planned, launch in plan.launches)
    return 2 if on_this_cpu and has_usual_timeout and all_light else 1


def _is_light(plan: Plan, planned: VariantPlan, launch: Launch) -> bool:
    """Return whether two such launches fit in memory. A user's code may be of any size or use a fixed port or file."""
    if launch.model and launch.job.virtual_gpu:
        return plan.machine.spare_bytes >= 2 * _VIRTUAL_RANK_BYTES
    if launch.model is None or launch.job.measuring:
        return False
    _, bytes_per_rank = launch.model.estimate(planned.variant)
    needed_bytes = 2 * (_IMPORT_BYTES + launch.job.ranks * _RANK_BYTES)
    return bytes_per_rank <= _LIGHT_MODEL_BYTES and needed_bytes <= plan.machine.spare_bytes


def request_for(
    plan: Plan, planned: VariantPlan, launch: Launch, records_folder: Path, stack: Interpreter | InImage
) -> LaunchRequest:
    """Return what a launcher needs to know to run one launch."""
    return LaunchRequest(
        job=launch.job,
        folder=records_folder / planned.variant.label / launch.name,
        nodes=plan.nodes_of(planned, launch),
        stack=stack,
        env=plan.site.env | planned.variant.env,
        timeout=plan.loaded.case.timeout,
        site=plan.site,
        gpus=plan.machine.gpu_ids,
        in_sandbox=plan.loaded.case.sandbox,
    )


def dry_run(plan: Plan, folder: Path, progress: Progress) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield each launch's name, its commands and its skip reason. This resolves locks, but installs nothing."""
    plan = resolve_stacks(plan, progress)
    for planned, launch in plan.launches:
        name, resolved = f"{planned.variant.label}/{launch.name}", planned.resolved_stack
        if planned.skip_reason:
            yield name, None, planned.skip_reason
            continue
        stack = planned_image(plan, resolved, progress) if plan.site.in_containers else resolved.interpreter
        if stack is None:
            assert resolved.lock is not None, "it was resolved above"
            stack = Interpreter(venv_python(resolved.lock, resolved.stack.spec.python), isolated=True)
        yield name, launcher_of(plan.site).commands(request_for(plan, planned, launch, folder / RECORDS, stack)), None


class Scheduler:
    """Runs every launch of a prepared plan, and the further launches that their results call for."""

    def __init__(self, plan: Plan, folder: Path, display: Display) -> None:
        self.plan, self.folder, self.display = plan, folder, display
        self.stop = threading.Event()
        self._slots = self._free_slots = concurrency(plan)
        self._changed = threading.Condition()
        self._site_failure: str | None = None
        """Once a node is lost, or a batch job is refused or cancelled, no further launch starts."""

    def run(self) -> Plan:
        """Run the launches that the report's claims need, and then the others. Return the plan as it then stands."""
        claimed = {variant.label for variant in claimed_variants(self.plan.loaded)}
        runnable = [(planned, launch) for planned, launch in self.plan.launches if planned.skip_reason is None]
        with ThreadPoolExecutor(self._slots) as pool:
            try:
                first = [pool.submit(self._run, *work) for work in runnable if work[0].variant.label in claimed]
                rest = [pool.submit(self._run, *work) for work in runnable if work[0].variant.label not in claimed]
                _wait_for(first)
                if first and rest and not self.plan.jobs.rehearses:
                    self._show_claims(claimed)
                _wait_for(rest)
                _wait_for([pool.submit(self._run, *work) for work in self._further_launches()])
            finally:
                self.stop.set()
        return self.plan

    def note_installed(self, planned: VariantPlan, installed: InstalledStack) -> None:
        """Record what the nodes found in their image. The host may have had no way to look inside it."""
        with self._changed:
            self.plan = self.plan.with_stack(planned.resolved_stack.as_installed(installed))
            save_plan(self.plan, self.folder)

    def _show_claims(self, labels: set[str]) -> None:
        """Say what has come of the report's claims, while the other launches go on."""
        spec = self.plan.run_spec()
        finished = [unit for unit in spec.units if unit.label in labels]
        verdict = judge(replace(spec, units=finished), self.folder / RECORDS)
        findings = [finding for finding in verdict.findings if finding.role == "main"]
        for claim in spec.claims:
            for finding in candidates(claim, findings):
                self.display.say(f"So far: {finding.check} {finding.result} for {finding.label}: {finding.summary}")
        if verdict.status == "reproduced":
            self.display.say("So far: the report is reproduced. The variants that it makes no claim about run next")

    def _further_launches(self) -> list[tuple[VariantPlan, Launch]]:
        """Return the launches that the comparisons of values call for.

        A variant whose values went wrong from an equal start is trained again, since only that tells if it was chance.
        One with a difference that 16 bits cannot tell from rounding is trained in float32, and so is its reference.
        """
        if not any(check.depends_on_start for check in self.plan.jobs.checks):
            return []
        by_label, further = {planned.variant.label: planned for planned in self.plan.variants}, {}
        for cell in examine(self.plan.run_spec(), self.folder / RECORDS)[1]:
            for variant in cell.variants:
                violated = [finding for finding in cell.findings_of(variant) if finding.result == "violated"]
                went_wrong = any(finding.spec.depends_on_start for finding in violated)
                if went_wrong and not (cell.findings_of(variant, "control") or self.plan.jobs.needs("rerun")):
                    further[variant.ref.label, RERUN] = Launch.rerun
                if cell.too_coarse(variant) and cell.comparison(variant).can_be_finer:
                    further |= {(side.ref.label, FLOAT32): Launch.in_float32 for side in (cell.reference, variant)}
        return [(by_label[label], make(by_label[label].launches[0])) for (label, _), make in further.items()]

    def _run(self, planned: VariantPlan, launch: Launch) -> None:
        """Run one launch. If it lacks memory or time, run what can tell how much memory it needs."""
        slots, is_virtual = self._slots_for(launch), launch.job.virtual_gpu is not None
        failure = self._launch(planned, launch, slots)
        lacked_memory = failure in ("host_oom", "oom_kill") or (failure == "device_oom" and not is_virtual)
        if lacked_memory and 0 < slots < self._slots:  # Another launch may have taken it.
            failure = self._launch(planned, launch, self._slots)
        if launch.job.observes_script and launch.job.calibrate_up_to and not failure:
            with suppress(Inconclusive):  # Without an optimizer step there is nothing to calibrate.
                seen = ScriptRecords(LaunchRecords("", self.folder / RECORDS / planned.variant.label / launch.name))
                self._run(planned, launch.perturbed(seen.compute_dtype))
        if launch.name == VALUES and not failure and (resumption := self.plan.loaded.case.resumption):
            self._interrupt_and_resume(planned, *launch.interrupted(planned.variant, resumption))
        if launch.name == MEMORY and failure == "device_oom" and is_virtual:
            self._run(planned, launch.without_memory_limit())
        if launch.name == MEMORY and failure in ("device_oom", "timeout"):
            for reduced in self.plan.jobs.at_reduced_depths(planned.variant, planned.model, _FALLBACK_DEPTHS):
                self._run(planned, reduced)

    def _interrupt_and_resume(self, planned: VariantPlan, saving: Launch, resuming: Launch) -> None:
        """Run the launch that saves a checkpoint and the one that loads it, which meet in the run folder."""
        folder = self.folder / RECORDS / planned.variant.label / saving.name
        if self.plan.site.has_nodes or self.plan.loaded.case.sandbox:
            reason = "ranks in a container, in a sandbox or on another machine do not see the run folder"
            write_json(folder / records.LAUNCH, records.LaunchRecord("not_started", reason))
            return
        try:
            if not self._launch(planned, saving, self._slots_for(saving)):
                self._launch(planned, resuming, self._slots_for(resuming))
        finally:
            shutil.rmtree(folder / records.CHECKPOINT, ignore_errors=True)

    def _slots_for(self, launch: Launch) -> int:
        """Return how many of this machine's slots a launch takes. On real GPUs, only memory launches share them."""
        scale = self.plan.scale_spec
        if self.plan.site.launcher_spec.is_scheduler:  # Each launch gets machines of its own.
            return 0
        shares_gpu = scale.shares_one_gpu and launch.job.measuring and not self.plan.jobs.needs("gpu_time")
        return 1 if scale.values_on_cpu or shares_gpu else self._slots

    @contextmanager
    def _holding(self, slots: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free_slots >= slots)
            self._free_slots -= slots
        try:
            yield
        finally:
            with self._changed:
                self._free_slots += slots
                self._changed.notify_all()

    def _launch(self, planned: VariantPlan, launch: Launch, slots: int) -> str | None:
        """Run one launch once it has its slots. Return the kind of its failure, or None if it did not fail."""
        job, label = launch.job, planned.variant.label
        stack = planned.resolved_stack.image or planned.resolved_stack.interpreter
        assert stack is not None, "it was installed, or it would have a skip reason"
        request = request_for(self.plan, planned, launch, self.folder / RECORDS, stack)
        with self._holding(slots):
            if self.stop.is_set():
                return None
            if self._site_failure:
                if not request.folder.exists():
                    write_json(request.folder / records.LAUNCH, records.LaunchRecord("not_started", self._site_failure))
                return None
            shutil.rmtree(request.folder, ignore_errors=True)  # An attempt beside other launches may have left records.
            ranks = f"as rank 0 of {job.ranks}" if job.rank_0_only else f"on {count(job.ranks, 'rank')}"
            self.display.say(f"Training {label} {ranks}" + ("" if launch.name == VALUES else f", for {launch.name}"))
            self.display.status(f"{label}: import")
            launcher_of(self.plan.site).launch(request, _ProgressObserver(self, planned))
        with suppress(Inconclusive):  # The verdict will say which record is damaged.
            return self._failure_in(LaunchRecords(label, request.folder), job)
        return None

    def _failure_in(self, recorded: LaunchRecords, job: Job) -> str | None:
        """Return the kind of a launch's failure if it has one, and note a failure of the site."""
        finished = recorded.passes["main"].finished and (job.measuring or recorded.launch.code == 0)
        is_site_lost = recorded.launch.ended in ("node_failed", "not_started")
        if finished and not is_site_lost:
            return None
        failure = first_failure(recorded)
        # A further job would wait in the queue only to find the same GPUs unusable.
        is_queued_in_vain = self.plan.site.launcher_spec.is_scheduler and job.uses_real_gpu
        if is_site_lost or (is_queued_in_vain and (failure.kind, failure.phase) == ("unsupported", "connect")):
            self._site_failure = f"not run, since the site failed {recorded.name}: {failure.summary}"
        return None if finished else failure.kind


@dataclass(frozen=True)
class _ProgressObserver:
    """Passes what a launcher reports about one launch on to the scheduler. `LaunchObserver` documents the methods."""

    scheduler: Scheduler
    planned: VariantPlan

    @property
    def stop(self) -> threading.Event:
        return self.scheduler.stop

    def entered(self, event: records.Event) -> None:
        step = f"step {event.step}, " if event.step else ""
        role = "" if event.role == "main" else f", {event.role}"
        self.scheduler.display.status(f"{self.planned.variant.label}{role}: {step}{event.phase}")

    def say(self, text: str) -> None:
        self.scheduler.display.say(text)

    def found(self, installed: InstalledStack) -> None:
        self.scheduler.note_installed(self.planned, installed)


def _wait_for(futures: list[Future[None]]) -> None:
    for future in futures:
        future.result()
