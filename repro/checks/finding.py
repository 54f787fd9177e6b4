"""What a check says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from repro.base.text import label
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

    @property
    def label(self) -> str:
        return label(self.cell, self.variant)


@dataclass(frozen=True)
class Cause:
    kind: Literal["layout", "initial_weights", "data", "forward", "gradients", "update", "memory", "time", "error"]
    summary: str


def attempt(check: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return check(*arguments)
    except Undecided as reason:
        return Answer("inconclusive", str(reason))
