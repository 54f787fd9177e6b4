"""The results of checks: what a check returns, the finding that the verdict makes of it, and the cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from repro.case.invariants import CheckName
from repro.registry.checks import CHECKS, CauseKind, CheckSpec
from repro.utils.text import count, label

if TYPE_CHECKING:
    from repro.results.failures import Failure

Result = Literal["held", "violated", "inconclusive"]
Status = Literal["reproduced", "not_reproduced", "failed_differently", "inconclusive"]
LimitSource = Literal["case", "calibration", "default", "exact"]
"""Where a limit came from. `exact` means that there is no tolerance."""
FindingRole = Literal["main", "control", "float32"]
"""The training that a finding is about: the main pass, the control pass, or the main pass repeated in float32."""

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
class Coverage:
    """What a check that held has looked at. It says nothing about anything else."""

    steps: tuple[int, int]
    """The first and the last step that it covers."""
    tensors: int
    """The number of tensors in which it would have noticed an error of `smallest_error`. The loss counts as one."""
    of_tensors: int
    """The number of tensors that there are."""
    sampled: bool = False
    """Whether some tensors were judged by a sample of their elements. A sketch is of all elements, and is no sample."""
    smallest_error: float = 0.0
    """The smallest error that would not have passed, relative to the loss, a gradient or an update. 0 means any."""

    def __str__(self) -> str:
        first, last = self.steps
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        tensors = f"{self.tensors} of {count(self.of_tensors, 'tensor')}, {'sampled' if self.sampled else 'whole'}"
        smallest = f", down to a relative error of {self.smallest_error:.2g}" if self.smallest_error else ""
        return f"{steps} and {tensors}{smallest}"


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
    coverage: Coverage | None = None
    uncovered: frozenset[str] = frozenset()
    """The tensors that `coverage` leaves out. A pass cannot clear a claim that names one."""
    presumed_noise: frozenset[str] = frozenset()
    """Those of them that only look like noise, which was not measured. With any, a pass cannot clear a claim."""
    gap: str | None = None
    """What else a pass leaves out, with the setting that would cover it. With a gap, a pass cannot clear a claim."""
    is_too_coarse: bool = False
    """There is a difference that is too large to pass, but that rounding might explain. A higher precision may tell."""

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
    role: FindingRole
    """The training that was judged. `control` only explains the cause. `float32` decides what `main` could not."""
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
    coverage: Coverage | None = None
    """What a check of values has looked at, if it held. It is null for any other finding."""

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
