"""Judges the variants of one cell against its reference."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from repro.base.text import listing
from repro.case.invariants import CheckName, Invariant
from repro.checks.completes import completes
from repro.checks.failure import Failure, first_failure
from repro.checks.finding import Answer, Finding, Undecided, attempt
from repro.checks.measured.table import MemoryRow, memory_rows
from repro.checks.question import Question
from repro.checks.subject import Subject
from repro.checks.table import MEASURED_CHECKS, NEED_A_GPU, SHAPE_CHECKS, VALUE_CHECKS
from repro.checks.values.cause import start_cause
from repro.checks.values.pair import Pair
from repro.contract.job import Role


@dataclass
class Cell:
    question: Question
    subjects: list[Subject]
    findings: list[Finding] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    memory: list[MemoryRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def judge(self) -> "Cell":
        for subject in self.subjects:
            self._judge_completes(subject)
            for invariant in self.question.invariants:
                self._judge(subject, invariant)
            with suppress(Undecided):  # The findings already say what could not be read.
                self._read_summaries(subject)
            if subject is not self.subjects[0]:
                with suppress(Undecided):
                    self._look_further(subject)
        self.memory = memory_rows(self.subjects, self.question)
        return self

    def pair(self, subject: Subject, role: Role) -> Pair:
        return Pair(self.subjects[0].values.passes[role], subject.values.passes[role], subject.unit.has_experts)

    def _add(self, check: CheckName, subject: Subject, role: Role, found: Answer) -> None:
        cell, name = subject.unit.cell, subject.name
        self.findings.append(Finding(check, name, cell, role, found.result, found.summary, found.value, found.limit))

    def findings_of(self, subject: Subject, role: Role) -> list[Finding]:
        return [each for each in self.findings if (each.variant, each.role) == (subject.name, role)]

    def _judge_completes(self, subject: Subject) -> None:
        try:
            found, failure = completes(subject, self.question.bug)
        except Undecided as reason:
            found, failure = Answer("inconclusive", str(reason)), None
        if failure:
            self.failures[subject.unit.label] = failure
        if failure and failure.kind in ("device_oom", "would_not_fit"):
            found = self._if_comparable(found, [subject])
        self._add("completes", subject, "main", found)

    def _if_comparable(self, found: Answer, subjects: list[Subject]) -> Answer:
        """Thunder without its fusers, or a model on fewer ranks, breaks any memory limit: but not as reported."""
        reasons = [
            f"{each.name} ran without {listing(each.executors_missing)}" for each in subjects if each.executors_missing
        ]
        reasons += [self.question.other_ranks] if self.question.other_ranks else []
        if found.result != "violated" or not reasons:
            return found
        return replace(found, result="inconclusive", summary=f"{found.summary}; but {reasons[0]}")

    def _judge(self, subject: Subject, invariant: Invariant) -> None:
        check, reference = invariant.check, self.subjects[0]
        if subject is reference:
            invariant = invariant.model_copy(update={"max_ratio": None})
            alone = check == "weight_shapes" and len(self.subjects) == 1
            if not (alone or check == "memory_growth" or invariant.max is not None):
                return
        if check in NEED_A_GPU and self.question.scale == "cpu":
            self._add(check, subject, "main", Answer("inconclusive", self.question.needs_gpu))
        elif check in MEASURED_CHECKS:
            found = attempt(MEASURED_CHECKS[check], reference, subject, invariant)
            if check in NEED_A_GPU:
                found = self._if_comparable(found, [subject, reference] if invariant.max_ratio else [subject])
            self._add(check, subject, "main", found)
        elif check != "completes":
            judge = (SHAPE_CHECKS | VALUE_CHECKS)[check]
            self._add(check, subject, "main", attempt(judge, self.pair(subject, "main"), invariant))

    def _read_summaries(self, subject: Subject) -> None:
        """Say what really ran, where that is not what was asked for."""
        name = subject.name
        missing = f" without {listing(subject.executors_missing)}" if subject.executors_missing else ""
        if missing and self.question.bug and self.question.scale != "cpu":
            self.doubts.append(f"{name} ran{missing}")
        for trained in (each.passes["main"] for each in subject.planned if each.passes["main"].finished):
            summary = trained.summaries[0]
            self.notes += [f"{name}: {note}" for note in summary.notes]
            if trained.job.uses_thunder:
                used = ", ".join(summary.executors_used) or "none"
                self.notes.append(f"{name} ran{missing}{' (not installed),' * bool(missing)} on the executors {used}")
            if trained.job.compiler.kind != "eager" and not summary.executors_used:
                self.notes.append(f"{name} asked for a compiler, but nothing was compiled")
                self.doubts.append(f"nothing was compiled in {name}")

    def _look_further(self, subject: Subject) -> None:
        """Judge the control where the starts differed; mention wrong values that no invariant asked about."""
        pair = self.pair(subject, "main")
        invariants = [each for each in self.question.invariants if each.check in VALUE_CHECKS]
        if not invariants or pair.shape_problems:
            return
        role: Role = "main"
        if start_cause(pair) and any(each.role == "control" for each in pair.variant.job.passes):
            role = "control"
            pair = self.pair(subject, role)
            unfinished = [side.launched for side in (pair.reference, pair.variant) if not side.finished]
            for invariant in invariants:
                if unfinished:
                    found = Answer("inconclusive", f"{unfinished[0].name}: {first_failure(unfinished[0]).summary}")
                else:
                    found = attempt(VALUE_CHECKS[invariant.check], pair, invariant)
                self._add(invariant.check, subject, role, found)
        judged = [each for each in self.findings_of(subject, role) if each.check in VALUE_CHECKS]
        if any(each.result != "held" for each in judged):
            return
        for check in ("gradients", "weights"):
            if all(each.check != check for each in judged):
                found = attempt(VALUE_CHECKS[check], pair, Invariant(check=check))
                if found.result == "violated":
                    unasked = f"{subject.unit.label} would violate `{check}`, which the case does not check"
                    self.notes.append(f"{unasked}: {found.summary}")
                    self.doubts += [unasked] if self.question.bug else []
                    return
