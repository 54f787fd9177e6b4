"""Runs a plan, or takes its earlier run from the cache, and says whether the bug showed.

Cuts a plan on the virtual GPU down to what a search needs, since a search runs it many times.
"""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from repro.case.invariants import Bug
from repro.results.failures import Failure
from repro.results.finding import Finding
from repro.run import folder as layout
from repro.run.plan import Plan, make_plan
from repro.search.outcome import Outcome
from repro.stack.interpreter import source_files
from repro.stack.lock import committed_lock, digest
from repro.stack.uv import Progress
from repro.utils import paths
from repro.utils.cache import file_lock, held_part, used
from repro.utils.text import label, listing
from repro.verdict.judge import Verdict, judge

_OF_THE_TERMINAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW.*|.*(TERM|TMUX|SSH_|SESSION|VSCODE).*"
)
"""Variables that change from one shell to the next. Any other may steer a rank."""


@dataclass(frozen=True)
class ProbeResult:
    outcome: Outcome
    reason: str
    folder: Path | None = None
    cached: bool = False
    verdict: Verdict | None = field(default=None, repr=False)


@dataclass
class Prober:
    """The first run in which the bug shows sets the signature. Any later one must have the same."""

    run: Callable[[Plan, Path], object]
    progress: Progress
    fresh: bool = False
    trusts_passes: bool = True
    """A search sees the bug show at this scale, or else finds nothing. So it need not doubt that it could."""
    signatures: dict[int | None, tuple[str, ...]] = field(default_factory=dict)
    """By the limit on layers, since the excess of a few layers may be another one than that of the whole model."""
    _done: set[Path] = field(default_factory=set)

    def __call__(self, plan: Plan, image_id: str = "") -> ProbeResult:
        if plan.skip_reason:
            return ProbeResult("unknown", plan.skip_reason)
        fresh = self.fresh or plan.site.runtime == "current"  # A package there may change and keep its version.
        folder = held_part("probes") / _key(plan, image_id)
        with file_lock(folder.with_suffix(".lock"), partial(self.progress, "Waiting for another search's probe")):
            usable = (folder / layout.VERDICT).exists() and (folder in self._done or not fresh)
            verdict = self._verdict(folder) if usable else None
            # What could not be decided may have been the machine's fault, or the network's.
            cached = verdict is not None and (verdict.status != "inconclusive" or folder in self._done)
            if verdict is None or not cached:
                shutil.rmtree(folder, ignore_errors=True)
                self.run(plan, layout.claim_folder(folder, plan.loaded.name))
                verdict = self._verdict(folder)
        self._done.add(folder)
        used(folder)
        outcome, reason = self._read(verdict, plan.loaded.case.bug, plan.options.layers)
        if outcome == "passes" and (doubts := layout.read_run(folder).question.doubts):
            reason += f", but {listing(doubts)}"
        return ProbeResult(outcome, reason, folder, cached, verdict)

    def _verdict(self, folder: Path) -> Verdict:
        question = layout.read_run(folder).question
        return judge(replace(question, doubts=[]) if self.trusts_passes else question, folder / layout.RECORDS)

    def _read(self, verdict: Verdict, bug: Bug | None, layers: int | None) -> tuple[Outcome, str]:
        if verdict.status == "not_reproduced":
            return "passes", verdict.reason
        if verdict.status == "inconclusive":
            undecided = (each.summary for each in verdict.findings if each.result == "inconclusive")
            return "unknown", next(undecided, verdict.reason)
        cause = verdict.cause.summary if verdict.cause else verdict.reason
        if bug and verdict.status != "reproduced":
            return "differs", f"{verdict.reason}. {cause}"
        signature = signature_of(verdict, bug)
        return "shows" if signature == self.signatures.setdefault(layers, signature) else "differs", cause


def signature_of(verdict: Verdict, bug: Bug | None) -> tuple[str, ...]:
    """What tells one failure from another, beyond all that `bug` says."""
    violated = [each for each in verdict.findings if each.role == "main" and each.result == "violated"]
    failures = [verdict.failures[each.label] for each in violated if each.label in verdict.failures]
    failures = [failure for failure in failures if not _is_past_a_ceiling(failure, violated)]
    errors = {re.sub(r"0x\w+|\d+|/\S+", "", f"{each.kind} {each.message}".splitlines()[0]) for each in failures}
    checks = set() if bug else {each.check for each in violated}
    kind = verdict.cause.kind if verdict.cause else ""
    return kind, *sorted(checks), *sorted(() if bug and bug.error else errors), *_largest_excess(verdict, violated)


def _is_past_a_ceiling(failure: Failure, violated: list[Finding]) -> bool:
    """A smaller model with the same excess no longer runs out of memory."""
    return failure.kind == "device_oom" and any(finding.check == "peak_memory" for finding in violated)


def _largest_excess(verdict: Verdict, violated: list[Finding]) -> list[str]:
    """Without its fusers Thunder is past any ratio, but with other tensors than those of the bug."""
    labels = {finding.label for finding in violated if finding.check == "peak_memory"}
    rows = [row for row in verdict.memory if label(row.cell, row.variant) in labels and row.gap and row.tensors]
    return [f"{row.tensors[0].dtype} of {row.tensors[0].executor}" for row in rows[:1]]


def _key(plan: Plan, image_id: str) -> str:
    """Of all that a run's records depend on."""
    resolved_stack = [
        (committed_lock(each.resolved_stack.stack), each.resolved_stack.versions) for each in plan.variants
    ]
    options = replace(plan.options, case="", source=None, jobs=1, scale=plan.scale)
    stacks = [each.resolved_stack.stack.spec for each in plan.variants]
    parts = (plan.loaded.name, plan.loaded.document.data, plan.loaded.files, options, plan.site, stacks, resolved_stack)
    inherited = sorted(each for each in os.environ.items() if not _OF_THE_TERMINAL.fullmatch(each[0]))
    return digest(*map(repr, parts), repr(inherited), str(plan.machine.gpu_bytes), image_id, _our_code())


@cache
def _our_code() -> str:
    return digest(*(each.read_text(encoding="utf-8") for each in source_files(paths.PACKAGE)))


FEW_LAYERS = 2


def quicker(plan: Plan, layers: int | None = None) -> Plan:
    """Return the plan with only the variants that the report's claims need, and with at most `layers` layers."""
    options = replace(plan.options, claimed_only=plan.scale_spec.has_virtual_gpu, layers=layers)
    return plan if options == plan.options else make_plan(options, plan.machine)


def has_layers_to_spare(plan: Plan) -> bool:
    """Return whether the excess may show on fewer layers. One that is judged by a GPU's size cannot."""
    case = plan.loaded.case
    ratios = {invariant.check for invariant in case.invariants if invariant.max_ratio is not None}
    claimed = {claim.check for claim in case.bug.claims} if case.bug else plan.jobs.checks
    models = [planned.model for planned in plan.variants]
    is_deep = all(model and model.full["n_layer"] > FEW_LAYERS for model in models)
    return plan.scale_spec.has_virtual_gpu and is_deep and claimed <= ratios
