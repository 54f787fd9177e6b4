"""Reads what a report complains of, and writes that as the `invariants` and the `bug` of the draft.

A quoted exception is the best evidence, and gives the signature that `bug.error` must match. Without one, words such
as "the loss differs" point to a check.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ByteSize, TypeAdapter

from repro.importer.memory_figures import PeakMemories, stated_peak
from repro.importer.questions import Questions, one_line
from repro.importer.report import Line
from repro.importer.runs import Run
from repro.registry.checks import CHECKS, COMPLETES, CheckSpec
from repro.utils.text import listing

_MAX_RATIO = 1.1
"""How many times the reference's memory or step time a draft allows."""
OUT_OF_MEMORY = "out of memory"
_MIN_SIGNATURE_LENGTH = 30
"""The number of characters below which the start of a message may not tell one failure from another."""


class _Wording(NamedTuple):
    """The words that point to one check. A clause must match both patterns."""

    subject: str
    complaint: str = ""
    also_check: str | None = None
    """A second check that the draft lists with this one, without claiming that it is violated."""


_DIFFERS = (
    r"differ|diverg|mismatch|wrong|incorrect|inconsistent|deviat|too (?:large|small)"
    r"|(?:not|n't) (?:the same|match|equal|agree)"
)
_IS_HIGHER = r"\b(?:more|higher|larger|hungr\w+|too much|twice|regress\w+|increase\w*)\b"
_CANNOT_LOAD = r"(?:cannot|can't|fails? to|n't|not) (?:be )?load|missing key"
_WORDINGS = {
    "local_shapes": _Wording(r"\bshapes?\b", _DIFFERS, also_check="weight_shapes"),
    "weights": _Wording(r"\b(?:weights|weight values|parameters)\b", _DIFFERS),
    "loss": _Wording(r"\bloss(?:es)?\b", _DIFFERS),
    "gradients": _Wording(r"\bgrad(?:ient)?s?\b", _DIFFERS),
    "finite": _Wording(r"\b(?:nans?|infs?|non-finite)\b"),
    "reload": _Wording(r"state.dict|\bcheckpoint\b", _CANNOT_LOAD),
    "memory_growth": _Wording(r"\bleak|memory (?:usage )?(?:keeps|grows)"),
    "peak_memory": _Wording(r"\bv?ram\b|memory", _IS_HIGHER),
    "step_time": _Wording(r"\bslow(?:er|down)\b|lower throughput|throughput (?:drop|regress)|perf\w* regression"),
    "completes": _Wording(r"\b(?:hangs?|hanging|deadlocks?|stuck|crash(?:es|ed)?)\b"),
}
"""The checks that a report's words can point to. A check with no row here is never claimed by a draft."""
_DEFAULT_INVARIANTS = ("weight_shapes", "loss", "gradients", "weights", "finite")
"""What a draft lists when the report has no symptom that the importer recognises."""

_OOM_WORDS = r"\booms?\b|out[ -]?of[ -]?memory"
CLAUSE_BOUNDARY = re.compile(r"[.!?;](?:\s|$)|\b(?:but|while|whereas|although|though)\b")
_NEGATION = re.compile(r"(?:\bno|\bnot|n't|\bwithout|\bnever|\bavoids?|\bprevents?)(?: \w+){0,2} $")
_EXCEPTION = re.compile(r"\b([A-Z]\w{0,60}(?:Error|Exception)|Exception|Unsupported)(?:: +(\S.*)|\s*$)")
_SIGNAL = re.compile(r"\b(SIGSEGV|SIGABRT|SIGBUS|SIGFPE|SIGILL)\b|Segmentation fault")
_NOT_FROM_TRAINING = re.compile(
    r"ChildFailed|SignalException|ProcessRaised|CalledProcess|are not (close|equal)|to tolerance"
)
"""Matches the errors of a launcher and of the reporter's own assertions, which the draft's ranks would never raise."""
_PEER_ERROR = re.compile(r"Dist\w+Error|Rendezvous|by peer|NCCL error|Watchdog")
"""Matches the errors that a rank raises because another rank has failed."""
_RUN_SPECIFIC = re.compile(r"""[\s(\['"]{1,3}(?:-?\d|/|[a-z]{1,2}\d+\b|<|_{2,}(?![a-z_]))\S*|\.\.\.""")
"""Matches sizes, addresses, paths, blanks such as `___` and the names in a trace, which differ between runs."""


@dataclass(frozen=True)
class Symptoms:
    """What a report complains of."""

    checks: dict[CheckSpec, int]
    """The checks that its words point to, each with the number of the first line that does."""
    error: str | None
    """The signature of its failure: text that the error message of a reproduction must contain."""

    def is_about_memory(self, checks: Iterable[CheckSpec]) -> bool:
        """Return whether the report runs out of memory, or any of these checks limits GPU memory."""
        return self.error == OUT_OF_MEMORY or any(map(_limits_memory, checks))


class _QuotedFailure(NamedTuple):
    """Where and how a report quotes a failure. Tuples sort with the likeliest bug first."""

    is_from_peer: bool
    is_in_sentence: bool
    line: int
    is_whole_message: bool


def find_symptoms(lines: list[Line], prose: list[Line], questions: Questions) -> Symptoms:
    """Return the failure that the report quotes, and the checks that its prose points to."""
    error = choose_signature(lines, questions)
    checks: dict[CheckSpec, int] = {}
    oom_line = None
    for line in prose:
        if _EXCEPTION.search(line.text) or line.text.startswith(("|", "[")):
            continue  # This is a pasted log or table.
        for clause in CLAUSE_BOUNDARY.split(line.text.lower()):
            for name, (subject, complaint, _) in _WORDINGS.items():
                if affirms(clause, subject) and (not complaint or affirms(clause, complaint)):
                    checks.setdefault(CHECKS[name], line.number)
            if oom_line is None and affirms(clause, _OOM_WORDS):
                oom_line = line.number
    if oom_line and error != OUT_OF_MEMORY:
        if error is None and all(_error_explains(OUT_OF_MEMORY, check) for check in checks):
            error = OUT_OF_MEMORY
        verb = "counts" if error == OUT_OF_MEMORY else "does not count"
        questions.ask(f"the text mentions running out of memory; the draft {verb} that as a symptom", oom_line)
    for check, number in checks.items():
        if error and not _error_explains(error, check):
            questions.ask(f"is the bug in {check.name}? The draft claims only the failure, which ends the run", number)
    return Symptoms(checks, error)


def affirms(clause: str, pattern: str) -> bool:
    """Return whether the pattern matches somewhere that no word such as "not" or "without" comes just before."""
    starts = (match.start() for match in re.finditer(pattern, clause))
    return any(not _NEGATION.search(clause[max(0, start - 40) : start]) for start in starts)


def _error_explains(error: str, check: CheckSpec) -> bool:
    """Return whether a complaint about this check is only another way to describe the error."""
    return check is COMPLETES or (error == OUT_OF_MEMORY and _limits_memory(check))


def _limits_memory(check: CheckSpec) -> bool:
    return "gpu_memory" in check.needs


def _takes_ratio(check: CheckSpec) -> bool:
    return "max_ratio" in check.options


def needs_reference(check: CheckSpec) -> bool:
    """Return whether the check, as a draft writes it, compares a variant with the reference."""
    return check.compares or _takes_ratio(check)


def choose_signature(lines: list[Line], questions: Questions) -> str | None:
    """Return the signature of the quoted failure that is likeliest to be the bug, and ask about the others.

    A rank's own error is preferred to what its peers say, a traceback to a sentence, and then the earliest.
    """
    failures: dict[str, _QuotedFailure] = {}
    for line in lines:
        looks_like_log = line is not lines[0] and re.match(r"(\S{1,40}: ?)?[\w.]{1,200}(:|$)", line.text)
        is_in_sentence = not (line.is_code or looks_like_log)
        signature, is_whole_message = _signature_in(line, is_in_sentence)
        if signature:
            is_from_peer = bool(_PEER_ERROR.search(line.text))
            failure = _QuotedFailure(is_from_peer, is_in_sentence, line.number, is_whole_message)
            failures[signature] = min(failure, failures.get(signature, failure))
    if not failures:
        return None
    chosen, *others = sorted(failures, key=failures.__getitem__)
    for other in others[:3]:
        questions.ask(f"which failure is the bug? The draft has '{chosen}', not '{other}'", failures[other].line)
    weaknesses = {
        "It may come from a rank that only lost its peer": failures[chosen].is_from_peer,
        "It is taken from a sentence, not from a traceback": failures[chosen].is_in_sentence,
        "It is only the part of the message that has no size or path": not failures[chosen].is_whole_message,
    }
    weakness = next((text for text, applies in weaknesses.items() if applies), None)
    if weakness and chosen != OUT_OF_MEMORY:
        questions.ask(f"does '{chosen}' tell this failure from any other? {weakness}", failures[chosen].line)
    return chosen


def _signature_in(line: Line, is_in_sentence: bool) -> tuple[str | None, bool]:
    """Return the signature of the failure on a line, if there is one, and whether it is the whole message."""
    if re.search(r"OutOfMemoryError|CUDA out of memory", line.text):
        return OUT_OF_MEMORY, True
    exception = _EXCEPTION.search(line.text)
    is_source_code = exception and re.search(r"(\b(raise|except|class|import)|#) ", line.text[: exception.start()])
    if exception is None or is_source_code or _NOT_FROM_TRAINING.search(line.text):
        signal = _SIGNAL.search(line.text)
        return (signal[1] or "SIGSEGV") if signal else None, True
    name, message = exception.groups(default="")
    if not line.is_code:  # In prose, the message ends with its code span.
        message = message.partition("`")[0]
    if is_in_sentence and (quote := re.search(r""" ["']""", message)) and quote.start() >= _MIN_SIGNATURE_LENGTH:
        message = message[: quote.start()]  # A title or a sentence often shortens the values that a message quotes.
    start, *later_parts = (one_line(part, 400)[:120].strip(" .,:") for part in _RUN_SPECIFIC.split(f" {message}"))
    longest = max(later_parts, key=len, default="")
    if len(start) < _MIN_SIGNATURE_LENGTH and len(longest) > max(len(start), _MIN_SIGNATURE_LENGTH / 2):
        return longest, False
    return f"{name}: {start}" if start else name, not later_parts


def choose_checks(symptoms: Symptoms, has_memory_figures: bool) -> list[CheckSpec]:
    """Return the checks that the draft should list, apart from the one that every run has."""
    checks = [check for check in symptoms.checks if check is not COMPLETES]
    if symptoms.error:  # After a crash there is nothing else to judge.
        checks = [check for check in checks if _error_explains(symptoms.error, check)]
    checks[1:1] = [CHECKS[name] for check in checks if (name := _WORDINGS[check.name].also_check)]
    if has_memory_figures:
        checks += [CHECKS[name] for name in _WORDINGS if _limits_memory(CHECKS[name])]
    if not (checks or symptoms.error or symptoms.checks):
        return [CHECKS[name] for name in _DEFAULT_INVARIANTS]
    return list(dict.fromkeys(checks))


def without_comparisons(checks: list[CheckSpec], questions: Questions) -> list[CheckSpec]:
    """Return the checks that can be decided when no run has a reference, and ask about the others."""
    if dropped := [check.name for check in checks if needs_reference(check)]:
        questions.ask(f"what should the run be compared with? Add a variant in order to check {listing(dropped)}")
    return [check for check in checks if not needs_reference(check)]


def write_invariants(checks: list[CheckSpec]) -> list[dict[str, Any]]:
    """Return the draft's `invariants`, which a case must not leave empty."""
    ratio = {"max_ratio": _MAX_RATIO}
    return [{"check": check.name} | (ratio if _takes_ratio(check) else {}) for check in checks or [COMPLETES]]


def runs_over_memory_limit(cells: list[list[Run]], peaks: PeakMemories) -> list[Run]:
    """Return the runs that, by the report's figures, need too much more memory than their reference."""
    to_bytes = TypeAdapter(ByteSize).validate_python
    runs = []
    for reference, *others in cells:
        baseline = stated_peak(reference, peaks)
        if baseline in (None, "OOM"):
            continue
        for run in others:
            peak = stated_peak(run, peaks)
            if peak == "OOM" or (peak and to_bytes(peak) > _MAX_RATIO * to_bytes(baseline)):
                runs.append(run)
    return runs


def write_bug(
    symptoms: Symptoms, checks: list[CheckSpec], over_memory_limit: list[dict[str, str]], questions: Questions
) -> dict[str, Any]:
    """Return the draft's `bug`, which is empty if the report has no symptom.

    `over_memory_limit` has the `cell` and `variant` of each run whose reported figure is too high. Those figures are
    better evidence than words, and better than an out-of-memory error, which depends on the size of the GPU.
    """
    memory_claims = [
        {"check": check.name, **run} for check in checks if _limits_memory(check) for run in over_memory_limit
    ]
    if symptoms.error and not (symptoms.error == OUT_OF_MEMORY and memory_claims):
        return {"error": symptoms.error}
    # A run that hangs or crashes shows nothing else.
    in_words = [COMPLETES] if COMPLETES in symptoms.checks else [check for check in symptoms.checks if check in checks]
    names = [check.name for check in in_words if not (memory_claims and _limits_memory(check))]
    if names:
        line = min(symptoms.checks[check] for check in in_words)
        questions.ask(f"does the report claim a violation of {listing(names)}? Only its wording suggests that", line)
    elif not memory_claims:
        questions.ask("what goes wrong? No symptom was found, so the draft has no `bug` and expects all checks to hold")
    if ratios := [check.name for check in checks if _takes_ratio(check)]:
        questions.ask(f"how much is too much? For {listing(ratios)}, the draft allows {_MAX_RATIO} times the reference")
    return {"violates": [*names, *memory_claims]} if names or memory_claims else {}
