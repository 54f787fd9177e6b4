"""What reports show of a run besides its verdict."""

from contextlib import suppress
from dataclasses import dataclass, field

from repro.checks.cell import Cell
from repro.checks.course import Course, courses_of
from repro.checks.finding import Finding, Undecided
from repro.checks.status import candidates
from repro.contract import records

MOST_COURSES = 6


@dataclass
class Details:
    claimed: list[Finding] = field(default_factory=list)
    """Those that could meet a claim of the report."""
    environments: dict[str, records.Environment] = field(default_factory=dict)
    """By variant: what its rank 0 found installed."""
    card: int | None = None
    """The size of the reporter's."""
    began: float | None = None
    seconds: float = 0.0
    """Of all launches together."""
    courses: list[Course] = field(default_factory=list)
    courses_left_out: int = 0


def details_of(cells: list[Cell]) -> Details:
    bug, main = cells[0].question.bug, [each for cell in cells for each in cell.findings if each.role == "main"]
    details = Details([each for claim in (bug.claims if bug else []) for each in candidates(claim, main)])
    details.card = cells[0].question.gpu_memory
    details.courses, details.courses_left_out = courses_of(cells, MOST_COURSES)
    for subject in (each for cell in cells for each in cell.subjects):
        for launched in subject.planned:
            with suppress(Undecided):
                details.seconds += launched.launch.seconds
                details.environments.setdefault(subject.unit.label, launched.environment)
                if details.began is None:
                    events = launched.read_lines(records.Event, launched.rank_folders[0] / records.EVENTS)
                    details.began = events[0].time if events else None
    return details
