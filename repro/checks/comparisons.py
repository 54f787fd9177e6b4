"""The comparisons of one cell, all by one calibration of its reference."""

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, attempt
from repro.checks.subject import Subject
from repro.checks.table import VALUE_CHECKS
from repro.checks.values.pair import Pair
from repro.checks.values.repeatable import repeatable
from repro.checks.values.soundness import Flaw, flaw_of, in_view_of, other_function
from repro.checks.values.tolerance import is_stated
from repro.checks.values.yardstick import Yardstick, yardstick_of
from repro.contract.job import Role


class Comparisons:
    def __init__(self, reference: Subject) -> None:
        self._reference = reference
        self._yardsticks: dict[Role, Yardstick | str] = {}
        self._flaws: dict[Role, Flaw | None] = {}
        self._pairs: dict[tuple[str, Role], Pair] = {}

    def calibration(self, role: Role) -> Yardstick | str:
        if role not in self._yardsticks:
            found = yardstick_of(self._reference.values.passes[role], role)
            if isinstance(found, Yardstick) and (flaw := self._flaw_by(found, role)):
                found = other_function(found, flaw) or found
            self._yardsticks[role] = found
        return self._yardsticks[role]

    def flaw(self, role: Role) -> Flaw | None:
        found = self.calibration(role)
        return None if isinstance(found, str) else self._flaw_by(found, role)

    def _flaw_by(self, yardstick: Yardstick, role: Role) -> Flaw | None:
        if role not in self._flaws:
            self._flaws[role] = flaw_of(yardstick, self._reference.unit.has_experts or yardstick.record.routes)
        return self._flaws[role]

    def pair(self, subject: Subject, role: Role) -> Pair:
        sides = (self._reference.values.passes[role], subject.values.passes[role])
        pair = Pair(*sides, subject.unit.has_experts, lambda: self.calibration(role))
        return self._pairs.setdefault((subject.name, role), pair)

    def compare(self, subject: Subject, role: Role, invariant: Invariant) -> Answer:
        def judge() -> Answer:
            answer = VALUE_CHECKS[invariant.check](self.pair(subject, role), invariant)
            return answer if is_stated(invariant) else in_view_of(self.flaw(role), answer, self._reference.name)

        return attempt(judge)

    def with_its_rerun(self, subject: Subject) -> Answer:
        def judge() -> Answer:
            sides = (subject.values.passes["main"], subject.rerun.passes["main"])
            answer = repeatable(Pair(*sides, subject.unit.has_experts, lambda: self.calibration("main")))
            flaw = self.flaw("main") if answer.result == "violated" and answer.limit_from != "exact" else None
            drifts = flaw is not None and flaw.answer.result != "violated"
            return in_view_of(flaw, answer, self._reference.name) if drifts else answer

        return attempt(judge)
