"""`completes`: every rank trains to the end."""

from repro.base.text import count
from repro.case.invariants import Bug
from repro.checks.evidence import Trained
from repro.checks.failure import Failure, first_failure
from repro.checks.finding import Answer


def matches_signature(failure: Failure, bug: Bug | None) -> bool:
    if bug is None or bug.error is None:
        return False
    return bug.error in f"{failure.summary}\n{failure.message}"


def completes(trained: Trained, bug: Bug | None) -> tuple[Answer, Failure | None]:
    if trained.finished:
        ranks, steps = count(len(trained.summaries), "rank"), count(len(trained.steps), "step")
        return Answer("held", f"{ranks} finished {steps}"), None
    failure = first_failure(trained.launched)
    # These may be the report's own failure, or just this card's size or a mistake in the config.
    ambiguous = failure.kind == "device_oom" or (failure.kind == "crash" and failure.phase == "build")
    violated = failure.is_defect or (ambiguous and matches_signature(failure, bug))
    return Answer("violated" if violated else "inconclusive", failure.summary), failure
