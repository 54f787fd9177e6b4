"""Runs a plan, or takes an earlier run of it from the cache, and says whether the bug showed."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from repro.case.invariants import Bug
from repro.results.finding import Finding
from repro.run import folder as layout
from repro.run.plan import Plan
from repro.run.planner import make_plan
from repro.stack.interpreter import source_files
from repro.stack.lock import committed_lock, digest
from repro.stack.uv import Progress
from repro.utils import paths
from repro.utils.cache import file_lock, held_part, used
from repro.utils.text import label, listing
from repro.verdict.judge import Verdict, judge

ProbeOutcome = Literal["shows", "passes", "differs", "unknown"]
"""The bug shows; or every invariant holds; or the case fails in another way; or it could not be run or decided."""

FEW_LAYERS = 2

_TERMINAL_VARIABLES = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW.*|.*(TERM|TMUX|SSH_|SESSION|VSCODE).*"
)
"""Variables that change from one shell to the next. Any other might steer a rank, and is part of the cache key."""


@dataclass(frozen=True)
class ProbeResult:
    """What came of one probe."""

    outcome: ProbeOutcome
    reason: str
    folder: Path | None = None
    cached: bool = False
    verdict: Verdict | None = field(default=None, repr=False)


@dataclass
class Prober:
    """Probes the plans of one search. The first run that shows the bug sets a signature for the later ones."""

    run: Callable[[Plan, Path], object]
    """Runs a plan into a folder."""
    progress: Progress
    fresh: bool = False
    """Ignore the runs that earlier searches left in the cache."""
    trusts_passes: bool = True
    """Accept a pass despite caveats such as a missing `shows_at`: the search itself confirms the bug at this scale."""
    signatures: dict[int | None, tuple[str, ...]] = field(default_factory=dict)
    """The signature for each limit on layers, since a few layers may have another excess than the whole model."""
    _probed: set[Path] = field(default_factory=set)

    def __call__(self, plan: Plan, image_id: str = "") -> ProbeResult:
        """Probe one plan. `image_id` tells apart the images that one name has stood for."""
        if plan.skip_reason:
            return ProbeResult("unknown", plan.skip_reason)
        # In the current interpreter, a package may change and keep its version.
        fresh = self.fresh or plan.site.runtime_spec.is_current_interpreter
        folder = held_part("probes") / _cache_key(plan, image_id)
        with file_lock(folder.with_suffix(".lock"), partial(self.progress, "Waiting for another search's probe")):
            is_usable = (folder / layout.VERDICT).exists() and (folder in self._probed or not fresh)
            verdict = self._judge(folder) if is_usable else None
            # An earlier search's inconclusive run is repeated, since the machine or the network may have caused it.
            cached = verdict is not None and (verdict.status != "inconclusive" or folder in self._probed)
            if verdict is None or not cached:
                shutil.rmtree(folder, ignore_errors=True)
                self.run(plan, layout.claim_folder(folder, plan.loaded.name))
                verdict = self._judge(folder)
        self._probed.add(folder)
        used(folder)
        outcome, reason = self._outcome(verdict, plan.loaded.case.bug, plan.options.layers)
        if outcome == "passes" and (caveats := layout.read_run(folder).question.doubts):
            reason += f", but {listing(caveats)}"
        return ProbeResult(outcome, reason, folder, cached, verdict)

    def _judge(self, folder: Path) -> Verdict:
        spec = layout.read_run(folder).question
        return judge(replace(spec, doubts=[]) if self.trusts_passes else spec, folder / layout.RECORDS)

    def _outcome(self, verdict: Verdict, bug: Bug | None, layers: int | None) -> tuple[ProbeOutcome, str]:
        if verdict.status == "not_reproduced":
            return "passes", verdict.reason
        if verdict.status == "inconclusive":
            summaries = (finding.summary for finding in verdict.findings if finding.result == "inconclusive")
            return "unknown", next(summaries, verdict.reason)
        cause = verdict.cause.summary if verdict.cause else verdict.reason
        if bug and verdict.status != "reproduced":
            return "differs", f"{verdict.reason}. {cause}"
        signature = signature_of(verdict, bug)
        return "shows" if signature == self.signatures.setdefault(layers, signature) else "differs", cause


def signature_of(verdict: Verdict, bug: Bug | None) -> tuple[str, ...]:
    """Return what tells this failure from another that meets the same claims: its cause, errors and excess memory."""
    violated = [finding for finding in verdict.findings if finding.role != "control" and finding.result == "violated"]
    past_a_ceiling = [finding for finding in violated if finding.spec.limits_peak_memory]
    failures = [verdict.failures[finding.label] for finding in violated if finding.label in verdict.failures]
    if past_a_ceiling:  # A smaller model with the same excess no longer runs out of memory.
        failures = [failure for failure in failures if failure.kind != "device_oom"]
    first_lines = (f"{failure.kind} {failure.message}".splitlines()[0] for failure in failures)
    errors = set() if bug and bug.error else {re.sub(r"0x\w+|\d+|/\S+", "", line) for line in first_lines}
    checks = set() if bug else {finding.check for finding in violated}
    kind = verdict.cause.kind if verdict.cause else ""
    return kind, *sorted(checks), *sorted(errors), *_largest_excess(verdict, past_a_ceiling)


def _largest_excess(verdict: Verdict, past_a_ceiling: list[Finding]) -> list[str]:
    """Name the tensors that make up most of the excess. Thunder without its fusers has one too, of other tensors."""
    labels = {finding.label for finding in past_a_ceiling}
    rows = [row for row in verdict.memory if label(row.cell, row.variant) in labels and row.gap and row.tensors]
    return [f"{row.tensors[0].dtype} of {row.tensors[0].executor}" for row in rows[:1]]


def _cache_key(plan: Plan, image_id: str) -> str:
    """Return a digest of everything that a run's records depend on."""
    resolved = [planned.resolved_stack for planned in plan.variants]
    stacks = [(stack.stack.spec, committed_lock(stack.stack), stack.versions) for stack in resolved]
    options = replace(plan.options, case="", source=None, jobs=1, scale=plan.scale)
    parts = (plan.loaded.name, plan.loaded.document.data, plan.loaded.files, options, plan.site, stacks)
    variables = sorted((name, value) for name, value in os.environ.items() if not _TERMINAL_VARIABLES.fullmatch(name))
    return digest(*map(repr, parts), repr(variables), str(plan.machine.gpu_bytes), image_id, _source_digest())


@cache
def _source_digest() -> str:
    return digest(*(path.read_text(encoding="utf-8") for path in source_files(paths.PACKAGE)))


def quicker(plan: Plan, layers: int | None = None) -> Plan:
    """Return a plan on the virtual GPU with only the variants that the claims need, and at most `layers` layers."""
    options = replace(plan.options, claimed_only=plan.scale_spec.has_virtual_gpu, layers=layers)
    return plan if options == plan.options else make_plan(options, plan.machine)


def has_layers_to_spare(plan: Plan) -> bool:
    """Return whether the bug may show on a few layers. An excess that is a ratio can; one over a GPU's size cannot."""
    case = plan.loaded.case
    ratios = {invariant.check for invariant in case.invariants if invariant.max_ratio is not None}
    claimed = {claim.check for claim in (case.bug.claims if case.bug else case.invariants)}
    is_deep = all(planned.model and planned.model.depth > FEW_LAYERS for planned in plan.variants)
    return plan.scale_spec.has_virtual_gpu and is_deep and claimed <= ratios
