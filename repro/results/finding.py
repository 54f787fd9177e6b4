"""The results of checks: what a check returns, the finding that the verdict makes of it, and the cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from repro.case.invariants import CheckName
from repro.protocol.job import Role
from repro.registry.checks import CHECKS, CauseKind, CheckSpec
from repro.utils.text import label

if TYPE_CHECKING:
    from repro.results.failures import Failure

Result = Literal["held", "violated", "inconclusive"]
Status = Literal["reproduced", "not_reproduced", "failed_differently", "inconclusive"]
LimitSource = Literal["case", "calibration", "default", "exact"]
"""Where a limit came from. `exact` means that there is no tolerance."""

LIMIT_NAMES: dict[LimitSource, str] = {
    "case": "the case's limit",
    "calibration": "calibrated limit",
    "default": "default limit",
}
"""What a summary calls a limit, by its source."""

_EARLIER_PHRASES = {
    "on the reporter's GPU of": "on the reporter's card of",
    "of GPU memory was available here": "were to be had here",
    "of its own magnitude": "of its length",
    "its rerun diverges": "its rerun departs",
    "holds a different": "has another",
}
"""The phrases in summaries of violations that have been reworded, each with what it replaced."""


class Inconclusive(Exception):
    """Raised when the records cannot decide a check. The message says why, and becomes the finding's summary."""


@dataclass(frozen=True)
class CheckResult:
    """What a check returns for one variant. The fields that `Finding` has too are described there."""

    result: Result
    summary: str
    value: float | None = None
    limit: float | None = None
    limit_from: LimitSource | None = None
    step: int | None = None
    tensor: str | None = None
    code: str | None = None
    kind: CauseKind | None = None
    """The kind of the cause, if the check can tell it. The summary then serves as the cause."""
    raw_error: str | None = None
    failure: "Failure | None" = None
    """How a launch of the variant failed, if that is what the check found."""

    @classmethod
    def exact(cls, summary: str, mismatches: int = 0, **details: Any) -> "CheckResult":
        """Return the result of a check that has no tolerance, which is violated if there is any mismatch."""
        return cls("violated" if mismatches else "held", summary, mismatches, 0, "exact", **details)


@dataclass(frozen=True)
class Finding:
    """The result of one check for one variant, as the verdict lists it."""

    check: CheckName
    """The name of the check."""
    variant: str
    """The name of the variant."""
    cell: str | None
    """The cell of the matrix, or null in a case without one."""
    role: Role
    """The pass that was judged. Findings of the control pass explain the cause, and never set the status."""
    result: Result
    """Whether the invariant held, was violated, or could not be decided."""
    summary: str
    """The result in words. The wording may change between releases."""
    value: float | None
    """The error, size, ratio or number of mismatches that was compared with the limit."""
    limit: float | None
    """The largest value that is allowed."""
    limit_from: LimitSource | None = None
    """Where the limit came from. `exact` means that there is no tolerance."""
    step: int | None = None
    """The first step at which the invariant is violated. Step 0 is the state before training."""
    tensor: str | None = None
    """The parameter or module that the value and the limit belong to."""
    code: str | None = None
    """A stable word for the kind of violation, from those of the check. It is null unless the result is violated."""
    raw_error: str | None = None
    """The error message that the summary paraphrases, as PyTorch or the wrapper worded it."""

    @property
    def label(self) -> str:
        """The name of the variant, after that of its cell if there is a matrix."""
        return label(self.cell, self.variant)

    @property
    def spec(self) -> CheckSpec:
        """The row of its check."""
        return CHECKS[self.check]


@dataclass(frozen=True)
class Cause:
    """The explanation of the most important violation of a run."""

    kind: CauseKind
    """The part of training in which the violation began."""
    summary: str
    """The explanation in words. The wording may change between releases."""
    step: int | None = None
    """The first step at which something differs."""
    tensor: str | None = None
    """The first parameter or module that differs, in the order of execution."""


def attempt(check: Callable[..., CheckResult], *arguments: Any) -> CheckResult:
    """Call a check, and turn an `Inconclusive` that it raises into an inconclusive result."""
    try:
        return check(*arguments)
    except Inconclusive as reason:
        return CheckResult("inconclusive", str(reason))


def earlier_wording(summary: str) -> str:
    """Return the summary of a violation as earlier releases worded it.

    A stored case may quote any part of such a summary under `says` or `error`, and must keep its verdict. So whoever
    rewords the summary of a violation adds the phrase to `_EARLIER_PHRASES`.
    """
    for phrase, earlier in _EARLIER_PHRASES.items():
        summary = summary.replace(phrase, earlier)
    return summary
