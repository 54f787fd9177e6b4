"""`completes`: every rank trains to the end, and would on the reporter's card."""

from contextlib import suppress
from dataclasses import replace

from repro.analysis.peak import peak_of, uncounted_bytes
from repro.case.invariants import Bug
from repro.protocol import records
from repro.results.failures import Failure, first_failure
from repro.results.finding import CheckResult, Inconclusive, Result
from repro.results.reader import LaunchRecords
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import count, gigabytes, listing


def matches_signature(failure: Failure, bug: Bug | None) -> bool:
    if bug is None or bug.error is None:
        return False
    if bug.claims_out_of_memory:
        return failure.kind in ("device_oom", "would_not_fit")
    # The traceback's own lines have qualified names and chained causes; its indented ones are only source.
    trace = failure.stacks.get(failure.rank or 0, "") if failure.kind == "crash" else ""
    lines = [failure.summary, failure.message, *(line for line in trace.splitlines() if not line.startswith(" "))]
    return bug.error in "\n".join(lines)


def completes(subject: VariantRecords, bug: Bug | None) -> tuple[CheckResult, Failure | None]:
    for launched in subject.planned:
        if not launched.passes["main"].finished:
            failure = replace(first_failure(launched), launch=launched.folder.name)
            result, caveat = _blame(failure, launched, subject, bug)
            return CheckResult(result, failure.summary + caveat), failure
    finished = _finished(subject.planned, subject)
    if subject.card is None or not subject.is_measured or subject.measured.job.device == "cpu":
        return CheckResult("held", finished), None
    peak, card = peak_of(subject), f"the reporter's card of {gigabytes(subject.card)}"
    if peak.lowest > subject.card:
        message = f"it would run out of memory on {card}: it needs {peak}"
        return CheckResult("violated", message), Failure("would_not_fit", message)
    if peak.highest + uncounted_bytes(subject) > subject.card:
        return CheckResult("inconclusive", f"{finished}, but {peak} is too near {card} to tell"), None
    return CheckResult("held", finished), None


def _blame(failure: Failure, launched: LaunchRecords, subject: VariantRecords, bug: Bug | None) -> tuple[Result, str]:
    """Whether the failure counts against the variant; if it might seem to and does not, why."""
    if failure.kind == "device_oom":
        return _blame_for_memory(failure, launched, subject)
    matches = matches_signature(failure, bug)
    if failure.is_defect and launched.job.rank_0_only and not matches:
        stand_in = "the virtual GPU" if launched.job.virtual_gpu else "fake collectives"
        return "inconclusive", f"; {stand_in} may be to blame"
    if failure.phase == "script" and failure.message.startswith("ImportError") and not matches:
        return "inconclusive", "; the script may be for other versions"
    counts = failure.is_defect or (matches and failure.kind == "crash" and failure.phase == "build")
    return "violated" if counts else "inconclusive", ""


def _blame_for_memory(failure: Failure, launched: LaunchRecords, subject: VariantRecords) -> tuple[Result, str]:
    card = subject.card
    if launched.job.model.kind == "script":
        return "inconclusive", "; a script's share of the card is not measured"
    if launched.job.measuring is None or failure.phase == "record":
        return "inconclusive", "; taking records needs more memory than training does"
    if card is None:
        return "inconclusive", "; state the reporter's gpu_memory to decide whether it should fit"
    if launched.job.rank_0_only and subject.unit.has_experts:
        return "inconclusive", "; fake collectives spoil the routing of experts"
    if launched.job.virtual_gpu:
        return _blame_for_virtual_memory(failure, subject, card)
    environment = launched.read(records.RankEnvironment, launched.rank_folders[failure.rank or 0] / records.ENVIRONMENT)
    room = (environment.device_bytes or 0) - max(0, (environment.device_bytes_taken or 0) - records.CONTEXT_BYTES)
    if room >= 0.99 * card:
        return "violated", ""
    smaller = f"; only {gigabytes(room)} were to be had here, and the reporter had {gigabytes(card)}"
    with suppress(Inconclusive):
        peak = peak_of(subject)
        if peak.lowest > card or peak.highest <= card:
            return "violated" if peak.lowest > card else "held", f"{smaller}, where it needs {peak}"
    return "inconclusive", smaller


def _blame_for_virtual_memory(failure: Failure, subject: VariantRecords, card: int) -> tuple[Result, str]:
    """What the virtual GPU sets aside for the CUDA context is an estimate, so the result must not hang on it."""
    peak = peak_of(subject)
    need = f"; with no limit it needs {gigabytes(peak.needed)}" if peak.needed else ""
    if max(peak.lowest, peak.allocated + (failure.cached_bytes or 0)) > card:
        return "violated", need
    return "inconclusive", f"{need}; that is too near the GPU's {gigabytes(card)} to tell"


def _finished(launches: list[LaunchRecords], subject: VariantRecords) -> str:
    trained = launches[0].passes["main"]
    who = count(len(trained.summaries), "rank")
    if trained.job.model.kind == "script":
        return f"{who} ran {trained.job.model.name} to its end"
    if trained.job.rank_0_only:
        who = f"a stand-in for rank 0 of {trained.job.ranks}"
    depths = sorted(depth(each.passes["main"]) for each in launches if each in subject.shallow)
    at = f", at {listing(map(str, depths))} layers" if depths and launches[0] in subject.shallow else ""
    return f"{who} finished {count(len(trained.steps), 'step')}{at}"
