"""The limits of the value checks. docs/checks.md has the measurements behind the defaults."""

import math
from dataclasses import dataclass, replace

from repro.case.invariants import Invariant
from repro.checks.finding import Answer
from repro.checks.values.pair import Pair

DEFAULT_RTOL = {
    "bfloat16": {"loss": 2e-3, "gradients": 0.05, "weights": 0.1},
    "float32": {"loss": 1e-5, "gradients": 1e-4, "weights": 1e-3},
}


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    stated: bool

    def __str__(self) -> str:
        return "the case's limit" if self.stated else "limit"


def tolerance(pair: Pair, invariant: Invariant) -> Tolerance:
    if invariant.rtol is not None or invariant.atol is not None:
        return Tolerance(invariant.rtol or 0.0, invariant.atol or 0.0, stated=True)
    dtypes = (pair.reference.job.model.dtype, pair.variant.job.model.dtype)
    return Tolerance(max(DEFAULT_RTOL[dtype][invariant.check] for dtype in dtypes), 0.0, stated=False)


def within_its_reach(answer: Answer, pair: Pair, limits: Tolerance) -> Answer:
    """A default limit convicts only where healthy runs have been measured to stay under it."""
    if answer.result != "violated" or limits.stated or not pair.began_alike or answer.value in (None, math.inf):
        return answer
    if pair.has_experts:
        reason = "rounding alone can send a token to another expert"
    elif pair.variant.job.device != "cpu":
        reason = "the default limits were measured on CPU ranks"
    else:
        return answer
    return replace(answer, result="inconclusive", summary=f"{answer.summary}; but {reason}: state rtol to decide")
