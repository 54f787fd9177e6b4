"""Runs a plan's launches, several at once where one cannot spoil another's figures."""

import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from repro.checks.table import VALUE_CHECKS
from repro.launch.table import launcher_of
from repro.protocol import records
from repro.protocol.io import write_json
from repro.results.failures import first_failure
from repro.results.reader import LaunchRecords
from repro.results.run_spec import MEMORY, VALUES
from repro.run.caveats import claimed_variants
from repro.run.concurrency import ALONE, at_once, share_of
from repro.run.jobs import FALLBACK_DEPTHS, Launch, rerun_of, without_limit
from repro.run.plan import Plan, VariantPlan
from repro.run.requests import request_for
from repro.stack.interpreter import InstalledStack
from repro.utils.text import count
from repro.verdict.judge import judge
from repro.verdict.status import candidates

_Work = tuple[VariantPlan, Launch]


class Display(Protocol):
    def say(self, text: str) -> None:
        """A step of the run that is worth a line."""

    def status(self, text: str) -> None:
        """What is happening now; the next call replaces it."""


@dataclass(frozen=True)
class _Observer:
    planned: VariantPlan
    display: Display
    stop: threading.Event

    def entered(self, event: records.Event) -> None:
        step = f"step {event.step}, " if event.step else ""
        which = "" if event.role == "main" else f", {event.role}"
        self.display.status(f"{self.planned.variant.label}{which}: {step}{event.phase}")

    def say(self, text: str) -> None:
        self.display.say(text)

    def found(self, installed: InstalledStack) -> None:
        self.planned.resolved_stack.adopt(installed)


def _wait_for(futures: list[Future[None]]) -> None:
    for future in futures:
        future.result()


class Queue:
    def __init__(self, plan: Plan, folder: Path, display: Display) -> None:
        self.plan, self.folder, self.display = plan, folder, display
        self._stop = threading.Event()
        self._room = threading.Condition()
        self._taken: list[float] = []
        self._site_failed: str | None = None
        """Once a node is lost or a job is refused or cancelled, no further launch starts."""

    def run(self) -> None:
        with ThreadPoolExecutor(at_once(self.plan)) as pool:
            try:
                claimed, others = self._planned()
                first, rest = ([pool.submit(self._run, *work) for work in part] for part in (claimed, others))
                _wait_for(first)
                if first and rest:
                    self._show_claims()
                _wait_for(rest)
                _wait_for([pool.submit(self._run, *work) for work in self._reruns()])
            finally:
                self._stop.set()

    def _planned(self) -> tuple[list[_Work], list[_Work]]:
        """Return the launches that the report's claims need, and the others."""
        needed = {variant.label for variant in claimed_variants(self.plan.loaded)}
        claimed: list[_Work] = []
        others: list[_Work] = []
        for planned in self.plan.variants:
            if planned.skip_reason is None:
                part = claimed if planned.variant.label in needed else others
                part += [(planned, launch) for launch in planned.launches]
        return claimed, others

    def _show_claims(self) -> None:
        """Say what has come of the report's claims, while the other launches go on."""
        question = self.plan.question()
        needed = {variant.label for variant in claimed_variants(self.plan.loaded)}
        verdict = judge(replace(question, units=[unit for unit in question.units if unit.label in needed]), self.folder)
        findings = [finding for finding in verdict.findings if finding.role == "main"]
        for claim in question.bug.claims if question.bug else []:
            for finding in candidates(claim, findings):
                self.display.say(f"So far: {finding.check} {finding.result} for {finding.label}: {finding.summary}")
        if verdict.status == "reproduced":
            self.display.say("So far: the report is reproduced. The variants that it does not rest on follow")

    def _reruns(self) -> list[_Work]:
        """Values that went wrong from an equal start may do so by chance: only training again can tell."""
        checks = self.plan.jobs.checks
        if "repeatable" in checks or not checks & set(VALUE_CHECKS):
            return []
        findings = judge(self.plan.question(), self.folder).findings
        wrong = {each.label for each in findings if each.check in VALUE_CHECKS and each.result == "violated"}
        wrong -= {each.label for each in findings if each.role == "control"}
        return [(each, rerun_of(each.launches[0])) for each in self.plan.variants if each.variant.label in wrong]

    def _run(self, planned: VariantPlan, launch: Launch) -> None:
        share, is_virtual = share_of(self.plan, planned, launch), launch.job.virtual_gpu is not None
        failure = self._launch(planned, launch, share)
        is_short_of_memory = failure in ("host_oom", "oom_kill") or (failure == "device_oom" and not is_virtual)
        if is_short_of_memory and 0 < share < ALONE:  # A neighbour may be to blame.
            failure = self._launch(planned, launch, ALONE)
        if launch.name == MEMORY and failure == "device_oom" and is_virtual:
            self._run(planned, without_limit(launch))
        if launch.name == MEMORY and failure in ("device_oom", "timeout"):
            for shallow in self.plan.jobs.shallow(planned.variant, planned.model, FALLBACK_DEPTHS):
                self._run(planned, shallow)

    @contextmanager
    def _admitted(self, share: float) -> Iterator[None]:
        with self._room:
            self._room.wait_for(lambda: sum(self._taken) + share <= ALONE + 1e-9)
            self._taken.append(share)
        try:
            yield
        finally:
            with self._room:
                self._taken.remove(share)
                self._room.notify_all()

    def _folder(self, planned: VariantPlan, launch: Launch) -> Path:
        return self.folder / planned.variant.label / launch.name

    def _launch(self, planned: VariantPlan, launch: Launch, share: float) -> str | None:
        """The kind of its failure, if it failed."""
        job, name, folder = launch.job, planned.variant.label, self._folder(planned, launch)
        stack = planned.resolved_stack.image or planned.resolved_stack.interpreter
        assert stack is not None, "installed, or it would have an obstacle"
        with self._admitted(share):
            if self._stop.is_set():
                return None
            if self._site_failed:
                if not folder.exists():
                    write_json(folder / records.LAUNCH, records.LaunchRecord("not_started", self._site_failed))
                return None
            shutil.rmtree(folder, ignore_errors=True)  # Of an attempt beside others.
            ranks = f"as rank 0 of {job.ranks}" if job.rank_0_only else f"on {count(job.ranks, 'rank')}"
            self.display.say(f"Training {name} {ranks}" + f", for {launch.name}" * (launch.name != VALUES))
            self.display.status(f"{name}: import")
            request = request_for(self.plan, planned, launch, self.folder, stack)
            launcher_of(self.plan.site).launch(request, _Observer(planned, self.display, self._stop))
        launched = LaunchRecords(name, folder)
        if launched.launch.ended in ("node_failed", "not_started"):
            self._site_failed = f"not run, since the site failed {name}: {first_failure(launched).summary}"
        finished = launched.passes["main"].finished and (job.measuring or launched.launch.code == 0)
        return None if finished else first_failure(launched).kind
