"""What a check says."""

from dataclasses import dataclass
from typing import Literal

from repro.case.invariants import CheckName
from repro.contract.job import Role

Result = Literal["held", "violated", "inconclusive"]


class Undecided(Exception):
    """The records cannot settle a check. The message says why."""


@dataclass(frozen=True)
class Answer:
    result: Result
    summary: str
    value: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Finding:
    check: CheckName
    variant: str
    cell: str | None
    role: Role
    result: Result
    summary: str
    value: float | None
    limit: float | None
