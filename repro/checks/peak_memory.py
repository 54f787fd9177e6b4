"""The check `peak_memory`: allocated GPU memory stays under a ceiling, and under a multiple of the reference's."""

from repro.analysis.context import CheckContext
from repro.analysis.peak import judge_peak, peak_of
from repro.results.finding import CheckResult


def peak_memory(context: CheckContext) -> CheckResult:
    """Compare the variant's peak with `max` and `max_ratio`, just as the memory table does with reported peaks."""
    reference = context.reference
    return judge_peak(peak_of(context.variant), lambda: peak_of(reference), reference.name, context.invariant)
