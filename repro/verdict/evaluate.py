"""The comparisons of one cell, all by one calibration of its reference.

Judges the variants of one cell against its reference.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product

from repro.analysis.calibration import NoiseFloor, noise_floor_of
from repro.analysis.comparison import Comparison
from repro.analysis.memory_rows import MemoryRow, memory_rows
from repro.analysis.peak import labelled_as_virtual
from repro.analysis.precision import MULTIPLE
from repro.analysis.reference_check import ReferenceMismatch, flaw_of, in_view_of, other_function
from repro.analysis.tolerance import is_stated
from repro.case.invariants import CheckName, Invariant
from repro.checks.completes import completes
from repro.checks.repeatable import repeatable
from repro.checks.table import MEASURED_CHECKS, NEED_THE_REPORTED_SETUP, OWN_CHECKS, SHAPE_CHECKS, VALUE_CHECKS
from repro.protocol.job import Role
from repro.protocol.records import Snapshot
from repro.registry.scales import SCALES
from repro.results.failures import Failure, first_failure
from repro.results.finding import CheckResult, Finding, Inconclusive, attempt
from repro.results.reader import PassRecords
from repro.results.run_spec import MEMORY, RunSpec
from repro.results.variant_records import VariantRecords
from repro.utils.text import listing
from repro.verdict.value_cause import start_cause


class Comparisons:
    def __init__(self, reference: VariantRecords) -> None:
        self._reference = reference
        self._yardsticks: dict[Role, NoiseFloor | str] = {}
        self._flaws: dict[Role, ReferenceMismatch | None] = {}
        self._pairs: dict[tuple[str, Role], Comparison] = {}

    def calibration(self, role: Role) -> NoiseFloor | str:
        if role not in self._yardsticks:
            found = noise_floor_of(self._reference.values.passes[role], role)
            if isinstance(found, NoiseFloor) and (flaw := self._flaw_by(found, role)):
                found = other_function(found, flaw) or found
            self._yardsticks[role] = found
        return self._yardsticks[role]

    def flaw(self, role: Role) -> ReferenceMismatch | None:
        found = self.calibration(role)
        return None if isinstance(found, str) else self._flaw_by(found, role)

    def _flaw_by(self, yardstick: NoiseFloor, role: Role) -> ReferenceMismatch | None:
        if role not in self._flaws:
            self._flaws[role] = flaw_of(yardstick, self._reference.unit.has_experts or yardstick.record.routes)
        return self._flaws[role]

    def pair(self, subject: VariantRecords, role: Role) -> Comparison:
        sides = (self._reference.values.passes[role], subject.values.passes[role])
        pair = Comparison(*sides, subject.unit.has_experts, lambda: self.calibration(role))
        return self._pairs.setdefault((subject.name, role), pair)

    def compare(self, subject: VariantRecords, role: Role, invariant: Invariant) -> CheckResult:
        def judge() -> CheckResult:
            answer = VALUE_CHECKS[invariant.check](self.pair(subject, role), invariant)
            return answer if is_stated(invariant) else in_view_of(self.flaw(role), answer, self._reference.name)

        return attempt(judge)

    def with_its_rerun(self, subject: VariantRecords) -> CheckResult:
        def judge() -> CheckResult:
            sides = (subject.values.passes["main"], subject.rerun.passes["main"])
            answer = repeatable(Comparison(*sides, subject.unit.has_experts, lambda: self.calibration("main")))
            flaw = self.flaw("main") if answer.result == "violated" and answer.limit_from != "exact" else None
            drifts = flaw is not None and flaw.answer.result != "violated"
            return in_view_of(flaw, answer, self._reference.name) if drifts else answer

        return attempt(judge)


@dataclass
class CellEvaluator:
    question: RunSpec
    subjects: list[VariantRecords]
    findings: list[Finding] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    memory: list[MemoryRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    answers: dict[Finding, CheckResult] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.comparisons = Comparisons(self.subjects[0])
        self.scale = SCALES[self.question.scale]
        self._compared = [each for each in self.question.invariants if each.check in VALUE_CHECKS]

    def judge(self) -> "CellEvaluator":
        for subject in self.subjects:
            self._judge_completes(subject)
            for invariant in self.question.invariants:
                self._judge(subject, invariant)
            with suppress(Inconclusive):  # The findings already say what could not be read.
                self._read_summaries(subject)
            self._judge_unlisted(subject)
            with suppress(Inconclusive):
                (self._judge_reference if subject is self.subjects[0] else self._look_further)(subject)
        self.memory = memory_rows(self.subjects, self.question)
        return self

    def pair(self, subject: VariantRecords, role: Role) -> Comparison:
        return self.comparisons.pair(subject, role)

    def _add(self, check: CheckName, subject: VariantRecords, role: Role, found: CheckResult) -> None:
        figures = (found.value, found.limit, found.limit_from, found.step, found.tensor)
        self.findings.append(
            Finding(check, subject.name, subject.unit.cell, role, found.result, found.summary, *figures)
        )
        self.answers[self.findings[-1]] = found

    def findings_of(self, subject: VariantRecords, role: Role) -> list[Finding]:
        return [each for each in self.findings if (each.variant, each.role) == (subject.name, role)]

    def _judge_completes(self, subject: VariantRecords) -> None:
        try:
            found, failure = completes(subject, self.question.bug)
        except Inconclusive as reason:
            found, failure = CheckResult("inconclusive", str(reason)), None
        if failure:
            self.failures[subject.unit.label] = failure
        if failure and failure.kind in ("device_oom", "would_not_fit"):
            found = self._if_comparable(found, [subject], self.question.other_gpu)
        if subject.virtual_gpu and (failure is None or failure.launch in (None, MEMORY)):
            found = labelled_as_virtual(found, subject.virtual_gpu)
        self._add("completes", subject, "main", found)

    def _if_comparable(
        self, found: CheckResult, subjects: list[VariantRecords], other_gpu: str | None = None
    ) -> CheckResult:
        """Thunder without its fusers, or a model on fewer ranks, breaks any memory limit: but not as reported."""
        reasons = [
            f"{each.name} ran without {listing(each.executors_missing)}" for each in subjects if each.executors_missing
        ]
        reasons += filter(None, [self.question.other_ranks, other_gpu])
        if found.result != "violated" or not reasons:
            return found
        return replace(found, result="inconclusive", summary=f"{found.summary}; but {reasons[0]}")

    def _judge(self, subject: VariantRecords, invariant: Invariant) -> None:
        check, reference = invariant.check, self.subjects[0]
        if subject is reference:
            invariant = invariant.model_copy(update={"max_ratio": None})
            alone = check == "weight_shapes" and len(self.subjects) == 1
            if not (alone or check in ("memory_growth", "repeatable", *OWN_CHECKS) or invariant.max is not None):
                return
        if not self.scale.can_decide(invariant.spec):
            self._add(check, subject, "main", CheckResult("inconclusive", self.question.needs_gpu))
        elif check in MEASURED_CHECKS:
            found = attempt(MEASURED_CHECKS[check], reference, subject, invariant)
            if check in NEED_THE_REPORTED_SETUP:
                found = self._if_comparable(found, [subject, reference] if invariant.max_ratio else [subject])
            if subject.virtual_gpu:
                found = labelled_as_virtual(found, subject.virtual_gpu)
            self._add(check, subject, "main", found)
        elif check in SHAPE_CHECKS:
            self._add(check, subject, "main", attempt(SHAPE_CHECKS[check], self.pair(subject, "main"), invariant))
        elif check in VALUE_CHECKS:
            self._add(check, subject, "main", self.comparisons.compare(subject, "main", invariant))
        elif check in OWN_CHECKS:
            self._add(check, subject, "main", attempt(OWN_CHECKS[check], subject.values.passes["main"]))
        elif check == "repeatable":
            self._add(check, subject, "main", self.comparisons.with_its_rerun(subject))

    def _judge_unlisted(self, subject: VariantRecords) -> None:
        """Comparing values means little if replicas or reruns disagree. Unless listed, they show only then."""
        listed = {each.check for each in self.question.invariants}
        found: dict[CheckName, CheckResult] = {}
        if self._compared and "replicas" not in listed:
            found["replicas"] = attempt(OWN_CHECKS["replicas"], subject.values.passes["main"])
        if "repeatable" not in listed and subject.rerun.folder.exists():
            found["repeatable"] = self.comparisons.with_its_rerun(subject)
            if found["repeatable"].result == "held":
                self.notes.append(f"{subject.unit.label} was trained again: {found['repeatable'].summary}")
        for check, answer in found.items():
            if answer.result == "violated":
                self._add(check, subject, "main", answer)

    def _judge_reference(self, subject: VariantRecords) -> None:
        """Against its repetition in a higher precision, wherever a limit rests on that."""
        if all(map(is_stated, self._compared)) or not self.subjects[1:]:
            return
        found = self.comparisons.calibration("main")
        if isinstance(found, str):
            self.notes += [f"the limits are the defaults, since {found}"] * bool(subject.values.job.calibrate_up_to)
            return
        self.notes.append(
            f"calibrated limits are {MULTIPLE} times the error of {subject.name} against {found.record.dtype}"
        )
        if (kink := found.kink(found.steps)) > found.bounds["gradients"].floor:
            self.notes.append(
                f"inputs within rounding of a ReLU's kink raise limits to as much as {MULTIPLE * kink:.2g}"
            )
        if (flaw := self.comparisons.flaw("main")) and flaw.answer.result == "violated":
            self._add(flaw.check, subject, "main", flaw.answer)

    def _read_summaries(self, subject: VariantRecords) -> None:
        """Say what really ran, where that is not what was asked for."""
        name = subject.name
        missing = f" without {listing(subject.executors_missing)}" if subject.executors_missing else ""
        if missing and self.question.bug and (subject.virtual_gpu or not self.scale.values_on_cpu):
            self.doubts.append(f"{name} ran{missing}")
        for trained in (each.passes["main"] for each in subject.planned if each.passes["main"].finished):
            summary = trained.summaries[0]
            self.notes += [f"{name}: {note}" for note in summary.notes]
            if _repeats_batches(trained):
                self.notes.append(f"the ranks of {name} drew equal batches, which hides a missing reduction")
                self.doubts += [f"the ranks of {name} drew equal batches"] * bool(self.question.bug and self._compared)
            if trained.job.uses_thunder:
                used = ", ".join(summary.executors_used) or "none"
                self.notes.append(f"{name} ran{missing}{' (not installed),' * bool(missing)} on the executors {used}")
            if trained.job.compiler.kind != "eager" and not summary.executors_used:
                self.notes.append(f"{name} asked for a compiler, but nothing was compiled")
                self.doubts.append(f"nothing was compiled in {name}")

    def _look_further(self, subject: VariantRecords) -> None:
        """Judge the control where the starts differed; mention wrong values that no invariant asked about."""
        pair, invariants = self.pair(subject, "main"), self._compared
        if not invariants or pair.shape_problems:
            return
        self._require_whole_records(pair)
        role: Role = "main"
        if start_cause(pair) and any(each.role == "control" for each in pair.variant.job.passes):
            role = "control"
            pair = self.pair(subject, role)
            unfinished = [side.launched for side in (pair.reference, pair.variant) if not side.finished]
            for invariant in invariants:
                if unfinished:
                    found = CheckResult("inconclusive", f"{unfinished[0].name}: {first_failure(unfinished[0]).summary}")
                else:
                    found = self.comparisons.compare(subject, role, invariant)
                self._add(invariant.check, subject, role, found)
        judged = [each for each in self.findings_of(subject, role) if each.check in VALUE_CHECKS]
        if any(each.result != "held" for each in judged):
            return
        for check in ("gradients", "weights"):
            if all(each.check != check for each in judged):
                found = self.comparisons.compare(subject, role, Invariant(check=check))
                if found.result == "violated":
                    unasked = f"{subject.unit.label} would violate `{check}`, which the case does not check"
                    self.notes.append(f"{unasked}: {found.summary}")
                    self.doubts += [unasked] if self.question.bug else []
                    return

    def _require_whole_records(self, pair: Comparison) -> None:
        """What no invariant reads may still hold the only sign of the bug."""
        snapshots: tuple[Snapshot, ...] = ("buffers", "gradients", "gradient_rms")
        try:
            for side, snapshot in product((pair.reference, pair.variant), snapshots):
                _ = side.snapshot(snapshot), side.history
        except Inconclusive as reason:
            self.doubts += [str(reason)] if self.question.bug else []
            raise


def _repeats_batches(trained: PassRecords) -> bool:
    """Though they were meant to differ: a workload need not draw from what we seed."""
    training = trained.job.training
    meant = trained.job.model.kind == "workload" and training.distinct_samples > training.accumulation
    return (
        meant and trained.job.processes > 1 and all(each[0].samples == each[1].samples != [] for each in trained.steps)
    )
