"""The check `repeatable`: when a variant is trained again in fresh processes, it gives the same values."""

from dataclasses import replace

from repro.analysis.context import CheckContext
from repro.analysis.repetition import compare_repetition
from repro.results.finding import CheckResult
from repro.results.variant_records import training_in


def repeatable(context: CheckContext) -> CheckResult:
    """Compare the variant's rerun with its first run, within the limits that the cell's reference calibrates."""
    variant = context.variant
    runs = replace(context.comparison, reference=variant.training("main"), variant=training_in(variant.rerun))
    return compare_repetition(runs, "its rerun")
