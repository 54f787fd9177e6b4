"""The verdicts of several cases, a line each."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError
from rich.table import Table
from rich.text import Text

from repro.protocol.job import FORMAT
from repro.report.console import PlainConsole
from repro.report.view import unexpected_pass
from repro.results.finding import Status
from repro.run.folder import RUN, SUMMARY, RunResult, judge_folder
from repro.utils.errors import BadInput
from repro.utils.redact import Redactor
from repro.utils.text import printable

_STYLES = {"as expected": "green", "not as expected": "bold red", "undecided": "yellow", "skipped": "dim"}


@dataclass(frozen=True)
class CaseRow:
    case: str
    scale: str
    status: Status | Literal["skipped"]
    as_expected: bool | None
    reason: str
    """The cause, where there is one."""
    folder: str | None = None

    @classmethod
    def of(cls, judged: RunResult) -> "CaseRow":
        verdict = judged.verdict
        explained = verdict.cause.summary if verdict.cause and verdict.status != "inconclusive" else verdict.reason
        reason = unexpected_pass(verdict) or explained
        return cls(verdict.case, verdict.scale, verdict.status, verdict.as_expected, reason, str(judged.folder))

    @property
    def outcome(self) -> str:
        if self.status in ("skipped", "inconclusive"):
            return "skipped" if self.status == "skipped" else "undecided"
        return "as expected" if self.as_expected else "not as expected"


@dataclass(frozen=True)
class SuiteSummary:
    cases: list[CaseRow]
    format: int = FORMAT

    @property
    def exit_code(self) -> int:
        outcomes = {each.outcome for each in self.cases}
        return 1 if "not as expected" in outcomes else 3 if "undecided" in outcomes or outcomes == {"skipped"} else 0

    @property
    def total(self) -> str:
        counts = Counter(each.outcome for each in self.cases)
        return ", ".join(f"{counts[each]} {each}" for each in _STYLES if counts[each])


@dataclass(frozen=True)
class SuiteResult:
    summary: SuiteSummary
    runs: dict[str, RunResult]
    """By case, in detail."""

    def scrub(self, text: str) -> str:
        for case in [each.case for each in self.runs.values()] or [""]:
            text = Redactor(case)(text)
        return text


def read_overview(folder: Path) -> SuiteResult:
    """Of the folder of `repro all`, with each run judged afresh."""
    try:
        stored = TypeAdapter(SuiteSummary).validate_json((folder / SUMMARY).read_bytes())
    except ValidationError:
        raise BadInput(f"{folder / SUMMARY} is damaged") from None
    if stored.format != FORMAT:
        raise BadInput(f"{folder / SUMMARY}: format {stored.format} is not one that this version reads; upgrade it")
    present = {each.parent.name for each in folder.glob(f"*/{RUN}")}
    ran = [each.case for each in stored.cases if each.folder]
    for name in (name for name in ran if name not in present):
        raise BadInput(f"{folder} has lost the run folder of {name!r:.100}")
    runs = {name: judge_folder(folder / name, detailed=True) for name in ran}
    lines = [replace(CaseRow.of(runs[each.case]), case=each.case) if each.folder else each for each in stored.cases]
    return SuiteResult(SuiteSummary(lines), runs)


def print_summary(summary: SuiteSummary, folder: Path) -> None:
    console = PlainConsole()
    console.width = console.report_width
    table = Table(box=None, pad_edge=False)
    for heading in ("Case", "Scale", "Status", "Why"):
        table.add_column(heading, no_wrap=heading != "Why", overflow="fold")
    for line in summary.cases:
        status = line.status.replace("_", " ")
        shown = Text(status.upper() if line.outcome == "not as expected" else status, _STYLES[line.outcome])
        table.add_row(Text(printable(line.case)), line.scale, shown, Text(printable(line.reason)))
    console.print(table)
    console.print(Text(f"\n{summary.total}. Records are in {printable(str(folder))}"), soft_wrap=True)
