"""What a check says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from repro.case.invariants import CheckName
from repro.protocol.job import Role
from repro.utils.text import label

Result = Literal["held", "violated", "inconclusive"]
Status = Literal["reproduced", "not_reproduced", "failed_differently", "inconclusive"]
LimitSource = Literal["case", "calibration", "default", "exact"]
"""Where a limit came from."""
CauseKind = Literal[
    "layout", "initial_weights", "data", "forward", "gradients", "update", "export", "memory", "time", "error"
]

LIMIT: dict[LimitSource, str] = {
    "case": "the case's limit",
    "calibration": "calibrated limit",
    "default": "default limit",
}


class Inconclusive(Exception):
    """The records cannot settle a check. The message says why."""


@dataclass(frozen=True)
class CheckResult:
    result: Result
    summary: str
    value: float | None = None
    limit: float | None = None
    limit_from: LimitSource | None = None
    step: int | None = None
    """The first at which it is violated."""
    tensor: str | None = None
    """The parameter or module that the figures are of."""
    kind: CauseKind | None = None
    """Where the check itself can tell."""
    quoted: str = ""
    """The error that the summary puts in other words. A signature may match either."""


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
    limit_from: LimitSource | None = None
    step: int | None = None
    tensor: str | None = None

    @property
    def label(self) -> str:
        return label(self.cell, self.variant)


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    summary: str
    step: int | None = None
    tensor: str | None = None
    """The first parameter or module that differs, in the order of execution."""


def attempt(check: Callable[..., CheckResult], *arguments: Any) -> CheckResult:
    try:
        return check(*arguments)
    except Inconclusive as reason:
        return CheckResult("inconclusive", str(reason))
