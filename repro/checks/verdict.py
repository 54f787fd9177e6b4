"""Judges a whole run: every invariant for every variant, then the status and the cause."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from repro.base.text import listing
from repro.case.invariants import Bug, CheckName, Invariant, Scale
from repro.checks.cause import Cause, control_sentence, layout_cause, start_cause, value_cause
from repro.checks.completes import completes, matches_signature
from repro.checks.evidence import Launched
from repro.checks.failure import Failure, first_failure
from repro.checks.finding import Answer, Finding, Undecided
from repro.checks.pair import Pair
from repro.checks.status import Status, candidates, decide
from repro.checks.table import CHECKS, answer
from repro.contract.job import FORMAT, Role

StackMatch = Literal["exact", "approximate", "different"]


@dataclass(frozen=True)
class Question:
    """All that judging needs besides the records."""

    case: str
    scale: Scale
    stack_match: StackMatch
    variants: list[str]
    invariants: list[Invariant]
    bug: Bug | None
    expected: Status
    has_experts: bool
    doubts: list[str]
    """Reasons why this run might pass though the bug is there."""


@dataclass(frozen=True)
class Verdict:
    format: int
    case: str
    scale: Scale
    stack_match: StackMatch
    status: Status
    as_expected: bool
    reason: str
    findings: list[Finding]
    cause: Cause | None
    failures: dict[str, Failure]
    """By variant."""
    notes: list[str]

    @property
    def exit_code(self) -> int:
        return 3 if self.status == "inconclusive" else 0 if self.as_expected else 1


def judge(question: Question, folder: Path) -> Verdict:
    """`folder` has a folder of records for each variant."""
    return _Judgement(question, {name: Launched(name, folder / name) for name in question.variants}).verdict()


@dataclass
class _Judgement:
    question: Question
    launches: dict[str, Launched]
    findings: list[Finding] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def verdict(self) -> Verdict:
        question, names = self.question, self.question.variants
        for name in names:
            self._judge_completes(name)
        for index, name in enumerate(names):
            self._judge_invariants(name, is_reference=index == 0)
            with suppress(Undecided):  # The findings already say what could not be read.
                self._read_summaries(name)
        main = list(self.findings)
        for name in names[1:]:
            with suppress(Undecided):
                self._look_further(name)

        with_signature = {name for name, each in self.failures.items() if matches_signature(each, question.bug)}
        status, reason = decide(main, names, question.bug, with_signature, question.doubts + self.doubts)
        return Verdict(
            format=FORMAT,
            case=question.case,
            scale=question.scale,
            stack_match=question.stack_match,
            status=status,
            as_expected=status == question.expected,
            reason=reason,
            findings=self.findings,
            cause=self._cause(main),
            failures=self.failures,
            notes=self.notes,
        )

    def _pair(self, name: str, role: Role) -> Pair:
        reference = self.launches[self.question.variants[0]]
        return Pair(reference.passes[role], self.launches[name].passes[role], self.question.has_experts)

    def _add(self, check: CheckName, name: str, role: Role, found: Answer) -> None:
        self.findings.append(Finding(check, name, None, role, found.result, found.summary, found.value, found.limit))

    def _judge_completes(self, name: str) -> None:
        try:
            found, failure = completes(self.launches[name].passes["main"], self.question.bug)
        except Undecided as reason:
            found, failure = Answer("inconclusive", str(reason)), None
        if failure:
            self.failures[name] = failure
        self._add("completes", name, "main", found)

    def _judge_invariants(self, name: str, is_reference: bool) -> None:
        pair = self._pair(name, "main")
        for invariant in self.question.invariants:
            if invariant.check == "completes" or (is_reference and not self._applies_to_reference(invariant)):
                continue
            if is_reference:
                invariant = invariant.model_copy(update={"max_ratio": None})
            reason = CHECKS[invariant.check].not_on_cpu if self.question.scale == "cpu" else None
            self._add(
                invariant.check, name, "main", Answer("inconclusive", reason) if reason else answer(pair, invariant)
            )

    def _applies_to_reference(self, invariant: Invariant) -> bool:
        return invariant.max is not None or len(self.question.variants) == 1

    def _read_summaries(self, name: str) -> None:
        """Say what really ran, where that is not what was asked for."""
        trained = self.launches[name].passes["main"]
        summary = trained.summaries[0]
        self.notes += [f"{name}: {note}" for note in summary.notes]
        if summary.executors_missing:
            used, missing = ", ".join(summary.executors_used) or "none", listing(summary.executors_missing)
            self.notes.append(f"{name} ran without {missing} (not installed); executors used: {used}")
            if self.question.bug and self.question.scale != "cpu":
                self.doubts.append(f"{name} ran without {missing}")
        if trained.job.compiler.kind != "eager" and not summary.executors_used:
            self.notes.append(f"{name} asked for a compiler, but nothing was compiled")
            self.doubts.append(f"nothing was compiled in {name}")

    def _look_further(self, name: str) -> None:
        """Judge the control where the starts differed; mention wrong gradients that no invariant asked about."""
        pair, invariants = self._pair(name, "main"), self.question.invariants
        values = [each for each in invariants if each.check in CHECKS and CHECKS[each.check].values]
        if not values or pair.shape_problems:
            return
        role: Role = "main"
        if start_cause(pair) and any(each.role == "control" for each in pair.variant.job.passes):
            role = "control"
            pair = self._pair(name, role)
            unfinished = [side.launched for side in (pair.reference, pair.variant) if not side.finished]
            for invariant in values:
                if unfinished:
                    found = Answer("inconclusive", f"{unfinished[0].name}: {first_failure(unfinished[0]).summary}")
                else:
                    found = answer(pair, invariant)
                self._add(invariant.check, name, role, found)
        judged = [each for each in self.findings if (each.variant, each.role) == (name, role) and each.check in CHECKS]
        if all(each.result == "held" and each.check != "gradients" for each in judged if CHECKS[each.check].values):
            found = answer(pair, Invariant(check="gradients"))
            if found.result == "violated":
                self.notes.append(f"{name} would violate `gradients`, which the case does not check: {found.summary}")

    def _cause(self, main: list[Finding]) -> Cause | None:
        """That of the most telling violation: a claimed one first, then a failure, values, memory and shapes."""
        bug, names = self.question.bug, self.question.variants
        claimed = [each for claim in (bug.claims if bug else []) for each in candidates(claim, main, names)]

        def order(finding: Finding) -> tuple[bool, int]:
            check = finding.check
            kind = 0 if check == "completes" else 1 if CHECKS[check].values else 2 if check == "peak_memory" else 3
            return finding not in claimed and check != "completes", kind

        finding = min((each for each in main if each.result == "violated"), key=order, default=None)
        if finding is None:
            return None
        if finding.check == "completes":
            return Cause("error", f"In {finding.variant}, {finding.summary}")
        if finding.check == "peak_memory":
            return Cause("memory", f"{finding.variant} allocates {finding.summary}.")
        try:
            return self._difference(finding, main)
        except Undecided as reason:
            self.notes.append(f"the cause could not be found: {reason}")
            return None

    def _difference(self, finding: Finding, main: list[Finding]) -> Cause:
        name, invariants = finding.variant, self.question.invariants
        pair = self._pair(name, "main")
        if not CHECKS[finding.check].values:
            return layout_cause(pair)
        cause = value_cause(pair, invariants)
        sentences = [cause.summary]
        if control := [each for each in self.findings if (each.variant, each.role) == (name, "control")]:
            sentences.append(control_sentence(self._pair(name, "control"), control, invariants))
        shapes_differ = any((e.variant, e.check, e.result) == (name, "local_shapes", "violated") for e in main)
        if shapes_differ and cause.kind != "layout":
            sentences.append(layout_cause(pair).summary)
        return Cause(cause.kind, " ".join(sentences))
