"""The verdicts of several cases, a line each."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from repro.checks.status import Status
from repro.contract.job import FORMAT
from repro.report.terminal import WIDTH, printable, unexpected_pass
from repro.run.folder import Judged

_STYLES = {"as expected": "green", "not as expected": "bold red", "undecided": "yellow", "skipped": "dim"}


@dataclass(frozen=True)
class Line:
    case: str
    scale: str
    status: Status | Literal["skipped"]
    as_expected: bool | None
    reason: str
    """The cause, where there is one."""
    folder: str | None = None

    @classmethod
    def of(cls, judged: Judged) -> "Line":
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
class Summary:
    cases: list[Line]
    format: int = FORMAT

    @property
    def exit_code(self) -> int:
        outcomes = {each.outcome for each in self.cases}
        return 1 if "not as expected" in outcomes else 3 if "undecided" in outcomes or outcomes == {"skipped"} else 0


def print_summary(summary: Summary, folder: Path) -> None:
    console = Console()
    console.width = max(60, min(console.width, WIDTH)) if console.is_terminal else WIDTH
    table = Table(box=None, pad_edge=False)
    for heading in ("Case", "Scale", "Status", "Why"):
        table.add_column(heading, no_wrap=heading != "Why", overflow="fold")
    for line in summary.cases:
        status = line.status.replace("_", " ")
        shown = Text(status.upper() if line.outcome == "not as expected" else status, _STYLES[line.outcome])
        table.add_row(Text(printable(line.case)), line.scale, shown, Text(printable(line.reason)))
    counts = Counter(each.outcome for each in summary.cases)
    console.print(table)
    total = ", ".join(f"{counts[each]} {each}" for each in _STYLES if counts[each])
    console.print(Text(f"\n{total}. Records are in {printable(str(folder))}"), soft_wrap=True)
