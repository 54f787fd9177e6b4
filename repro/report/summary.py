"""The result of running several cases: a row for each, and the exit code and total that they add up to."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from repro.protocol.job import FORMAT
from repro.report.view import unexpected_pass
from repro.results.finding import Status
from repro.run.folder import RunResult
from repro.utils.redact import Redactor

CaseOutcome = Literal["as expected", "not as expected", "undecided", "skipped"]


@dataclass(frozen=True)
class CaseRow:
    """One case in `summary.json`."""

    case: str
    scale: str
    status: Status | Literal["skipped"]
    as_expected: bool | None
    reason: str
    """The warning of an unexpected pass, or the cause of a violation, or else the reason for the status."""
    folder: str | None = None
    """The run folder, once the case has been judged."""

    @classmethod
    def of(cls, result: RunResult) -> "CaseRow":
        """Return the row of a judged run."""
        verdict = result.verdict
        explained = verdict.cause.summary if verdict.cause and verdict.status != "inconclusive" else verdict.reason
        reason = unexpected_pass(verdict) or explained
        return cls(verdict.case, verdict.scale, verdict.status, verdict.as_expected, reason, str(result.folder))

    @property
    def outcome(self) -> CaseOutcome:
        """How this case counts in the total."""
        if self.status in ("skipped", "inconclusive"):
            return "skipped" if self.status == "skipped" else "undecided"
        return "as expected" if self.as_expected else "not as expected"


@dataclass(frozen=True)
class SuiteSummary:
    """The contents of `summary.json`."""

    cases: list[CaseRow]
    format: int = FORMAT

    @property
    def exit_code(self) -> int:
        """1 if any case is not as expected; otherwise 3 if any is undecided or all were skipped; otherwise 0."""
        outcomes = {row.outcome for row in self.cases}
        if "not as expected" in outcomes:
            return 1
        return 3 if "undecided" in outcomes or outcomes == {"skipped"} else 0

    @property
    def total(self) -> str:
        """The number of cases with each outcome, as in "3 as expected, 1 skipped"."""
        counts = Counter(row.outcome for row in self.cases)
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(CaseOutcome) if counts[outcome])


@dataclass(frozen=True)
class SuiteResult:
    """The folder of `repro all`, with its summary and its runs."""

    folder: Path
    summary: SuiteSummary
    runs: dict[str, RunResult]
    """The results of the cases that ran, with their details, by the case's name."""

    def redact(self, text: str) -> str:
        """Return the text without the secrets of this environment or of any case that ran."""
        for case in [result.case for result in self.runs.values()] or [""]:
            text = Redactor(case)(text)
        return text
