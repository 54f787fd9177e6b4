"""`completes`: every rank trains to the end, and would on the reporter's card."""

from contextlib import suppress
from dataclasses import replace

from repro.base.text import count, gigabytes, listing
from repro.case.invariants import Bug
from repro.checks.evidence import Launched
from repro.checks.failure import Failure, first_failure
from repro.checks.finding import Answer, Undecided
from repro.checks.measured.peak import peak_of
from repro.checks.subject import Subject, depth

_CONTEXT_BYTES = 1_500_000_000
"""The most that a process's own CUDA context and communicators take of any card, the reporter's included."""


def matches_signature(failure: Failure, bug: Bug | None) -> bool:
    if bug is None or bug.error is None:
        return False
    if bug.claims_out_of_memory:
        return failure.kind in ("device_oom", "would_not_fit")
    return bug.error in f"{failure.summary}\n{failure.message}"


def completes(subject: Subject, bug: Bug | None) -> tuple[Answer, Failure | None]:
    finished, stand_ins = [], [each for each in subject.shallow if each.passes["main"].finished]
    for launched in subject.planned:
        if launched.passes["main"].finished:
            finished.append(launched)
            continue
        failure = replace(first_failure(launched), launch=launched.folder.name)
        violated, caveat = _blame(failure, launched, subject, bug)
        if violated or launched is not subject.memory or len(stand_ins) < 3:
            return Answer("violated" if violated else "inconclusive", failure.summary + caveat), failure
        finished += stand_ins
    with suppress(Undecided):  # No peak was asked for, or its own finding says why there is none.
        if subject.card and (peak := peak_of(subject)).lowest > subject.card:
            message = f"it would run out of memory on the reporter's card of {gigabytes(subject.card)}: it needs {peak}"
            return Answer("violated", message), Failure("would_not_fit", message)
    return Answer("held", _finished(finished, subject)), None


def _blame(failure: Failure, launched: Launched, subject: Subject, bug: Bug | None) -> tuple[bool, str]:
    """Whether the failure counts against the variant; if it might seem to and does not, why."""
    if failure.kind == "device_oom":
        if launched is subject.values:
            return False, "; ranks that record values need more than training does"
        if subject.card is None:
            return False, "; state the reporter's gpu_memory to decide whether it should fit"
        environment = launched.environment
        others = max(0, (environment.device_bytes_taken or 0) - _CONTEXT_BYTES)
        room = (environment.device_bytes or 0) - others
        needed = (failure.allocated_bytes or 0) + (failure.requested_bytes or 0)
        if launched.job.backend == "fake" and subject.unit.has_experts:
            return False, "; fake collectives spoil the routing of experts"
        if room >= 0.99 * subject.card or needed > subject.card:
            return True, ""
        return False, f"; only {gigabytes(room)} were to be had here, and the reporter had {gigabytes(subject.card)}"
    if matches_signature(failure, bug) and failure.kind == "crash" and failure.phase == "build":
        return True, ""
    if failure.is_defect and launched.job.backend == "fake" and not matches_signature(failure, bug):
        return False, "; fake collectives may be to blame"
    return failure.is_defect, ""


def _finished(launches: list[Launched], subject: Subject) -> str:
    trained = launches[0].passes["main"]
    who = count(len(trained.summaries), "rank")
    if trained.job.backend == "fake":
        who = f"a stand-in for rank 0 of {trained.job.ranks}"
    depths = sorted(depth(each.passes["main"]) for each in launches if each in subject.shallow)
    at = f", at {listing(map(str, depths))} layers" if depths and launches[0] in subject.shallow else ""
    return f"{who} finished {count(len(trained.steps), 'step')}{at}"
