"""`peak_memory`: allocated device memory stays under a ceiling, and under a multiple of the reference's."""

from collections.abc import Callable

from repro.analysis.peak import Peak, peak_of
from repro.case.invariants import Invariant
from repro.results.finding import CheckResult, Inconclusive, Result
from repro.results.variant_records import VariantRecords
from repro.utils.text import gigabytes


def peak_memory(reference: VariantRecords, variant: VariantRecords, invariant: Invariant) -> CheckResult:
    return judge_peak(peak_of(variant), lambda: peak_of(reference), reference.name, invariant)


def judge_peak(peak: Peak, reference: Callable[[], Peak], reference_name: str, invariant: Invariant) -> CheckResult:
    """Also judges the reporter's own figures."""
    answers = []
    if invariant.max is not None:
        summary = f"{peak} (ceiling {gigabytes(invariant.max)})"
        answers.append(
            CheckResult(_result(peak, invariant.max, invariant.max), summary, peak.figure, invariant.max, "case")
        )
    if (ratio := invariant.max_ratio) is not None:
        try:
            other = reference()
        except Inconclusive as reason:
            answers.append(CheckResult("inconclusive", str(reason)))
        else:
            summary = f"{peak}: {peak.figure / other.figure:.3f} times {reference_name}, {other} (limit {ratio:g})"
            result = _result(peak, ratio * other.lowest, ratio * other.highest)
            answers.append(CheckResult(result, summary, peak.figure, ratio * other.figure, "case"))
    return min(answers, key=lambda each: (("violated", "inconclusive", "held").index(each.result), each.limit or 0))


def _result(peak: Peak, lowest_limit: float, highest_limit: float) -> Result:
    if peak.lowest > highest_limit:
        return "violated"
    return "held" if peak.highest <= lowest_limit else "inconclusive"
