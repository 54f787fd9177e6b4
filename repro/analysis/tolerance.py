"""The limit of a value check: the case's, a calibrated one or the default; and when passing it convicts."""

import math
from dataclasses import dataclass, field, replace

from repro.analysis.comparison import Comparison
from repro.analysis.precision import BOUNDS, MULTIPLE, coarsest
from repro.case.invariants import Invariant
from repro.results.finding import LIMIT, CheckResult, LimitSource


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    source: LimitSource
    by_tensor: dict[str, float] = field(default_factory=dict)
    """In place of `rtol`."""

    def of(self, name: str) -> float:
        return self.by_tensor.get(name, self.rtol)

    def __str__(self) -> str:
        return LIMIT[self.source]


def is_stated(invariant: Invariant) -> bool:
    return invariant.rtol is not None or invariant.atol is not None


def tolerance(pair: Comparison, invariant: Invariant) -> Tolerance:
    """A calibrated one is the check's to fill in."""
    if is_stated(invariant):
        return Tolerance(invariant.rtol or 0.0, invariant.atol or 0.0, "case")
    return Tolerance(
        BOUNDS[pair.precision][invariant.check].default, 0.0, "calibration" if pair.yardstick else "default"
    )


def within_its_reach(answer: CheckResult, pair: Comparison, check: str) -> CheckResult:
    """A limit that the case did not state convicts only where healthy runs are known to stay under it."""
    if answer.result != "violated" or answer.limit_from == "case" or answer.value is None or not pair.began_alike:
        return answer
    jobs, calibrated = (pair.reference.job, pair.variant.job), answer.limit_from == "calibration"
    alike = all(job.compiler.kind == "eager" for job in jobs) and pair.reference.dtype == pair.variant.dtype
    widest = MULTIPLE * BOUNDS[coarsest(jobs[0].device, pair.precision)][check].cap
    gross = answer.value > widest / BOUNDS[pair.precision][check].default * (answer.limit or math.inf)
    if pair.routes and not (calibrated and pair.precision == "float32"):
        reason = "rounding alone can send a token to another expert, or make any other pick come out otherwise"
    elif any(each.draws_random for each in pair.reference.summaries) and not alike:
        reason = "the model draws random numbers, which another compiler or dtype need not draw alike"
    elif not calibrated and not gross and (jobs[0].device != "cpu" or jobs[0].model.kind != "litgpt"):
        reason = "the default limits were measured with LitGPT on CPU ranks"
    elif (
        not calibrated and (check, pair.precision) == ("weights", "bfloat16") and answer.value < 2 * (answer.limit or 0)
    ):
        reason = "healthy runs have come close to this default limit"
    else:
        return answer
    return replace(answer, result="inconclusive", summary=f"{answer.summary}; but {reason}: state rtol to decide")
