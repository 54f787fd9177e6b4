"""What a report complains of: a traceback, or failing that its words."""

import re
from dataclasses import dataclass

from repro.case.invariants import CheckName
from repro.intake.lines import Line
from repro.intake.questions import Questions, one_line

OUT_OF_MEMORY = "out of memory"
_DIFFER = (
    r"differ|diverg|mismatch|wrong|incorrect|inconsistent|deviat|too (?:large|small)"
    r"|(?:not|n't) (?:the same|match|equal|agree)"
)
_WORDS: dict[CheckName, tuple[str, str]] = {
    "local_shapes": (r"\bshapes?\b", _DIFFER),
    "weights": (r"\b(?:weights|weight values|parameters)\b", _DIFFER),
    "loss": (r"\bloss(?:es)?\b", _DIFFER),
    "gradients": (r"\bgrad(?:ient)?s?\b", _DIFFER),
    "finite": (r"\b(?:nans?|infs?|non-finite)\b", ""),
    "reload": (r"state.dict|\bcheckpoint\b", r"(?:cannot|can't|fails? to|n't|not) (?:be )?load|missing key"),
    "memory_growth": (r"\bleak|memory (?:usage )?(?:keeps|grows)", ""),
    "peak_memory": (r"\bv?ram\b|memory", r"\b(?:more|higher|larger|hungr\w+|too much|twice|regress\w+|increase\w*)\b"),
    "step_time": (r"\bslow(?:er|down)\b|lower throughput|throughput (?:drop|regress)|perf\w* regression", ""),
    "completes": (r"\b(?:hangs?|hanging|deadlocks?|stuck|crash(?:es|ed)?)\b", ""),
}
"""A clause must have both."""
_OOM = r"\booms?\b|out[ -]?of[ -]?memory"
_CLAUSES = re.compile(r"[.!?;](?:\s|$)|\b(?:but|while|whereas|although|though)\b")
_DENIED = re.compile(r"(?:\bno|\bnot|n't|\bwithout|\bnever)(?: \w+){0,2} $")
_RAISED = re.compile(r"\b([A-Z]\w{0,60}(?:Error|Exception)|Exception|Unsupported)(?:: +(\S.*)|\s*$)")
_SIGNAL = re.compile(r"\b(SIGSEGV|SIGABRT|SIGBUS|SIGFPE|SIGILL)\b|Segmentation fault")
_OF_PEERS = re.compile(
    r"ChildFailed|SignalException|ProcessRaised|CalledProcess|Dist\w+Error|Rendezvous|by peer|NCCL|Watchdog"
)
_OF_ONE_RUN = re.compile(r"""[\s(\['"]{1,3}(?:-?\d|/|[a-z]{1,2}\d+\b|<)|\.\.\.|`$""")
"""Sizes, addresses, paths and a trace's own names: a smaller model has others."""


@dataclass(frozen=True)
class Symptoms:
    checks: dict[CheckName, int]
    """With the line that suggests each."""
    error: str | None
    """The signature."""
    error_line: int | None


def symptoms_of(lines: list[Line], prose: list[Line], questions: Questions) -> Symptoms:
    checks: dict[CheckName, int] = {}
    errors: dict[str, int] = {}
    for line in lines:
        if signature := _signature(line):
            errors.setdefault(signature, line.number)
    for line in (each for each in prose if not _RAISED.search(each.text) and not each.text.startswith(("|", "["))):
        for clause in _CLAUSES.split(line.text.lower()):
            for check, (subject, predicate) in _WORDS.items():
                if _affirms(subject, clause) and (not predicate or _affirms(predicate, clause)):
                    checks.setdefault(check, line.number)
            if _affirms(_OOM, clause):
                errors.setdefault(OUT_OF_MEMORY, line.number)
    error = next(iter(errors), None)
    for other in list(errors)[1:4]:
        questions.ask(f"which failure is the bug? The draft has the first, and not '{other}'", errors[other])
    return Symptoms(checks, error, errors.get(error or ""))


def _affirms(pattern: str, clause: str) -> bool:
    return any(
        not _DENIED.search(clause[max(0, each.start() - 40) : each.start()]) for each in re.finditer(pattern, clause)
    )


def _signature(line: Line) -> str | None:
    raised = _RAISED.search(line.text)
    if re.search(r"OutOfMemoryError|CUDA out of memory", line.text):
        return OUT_OF_MEMORY
    if (
        raised is None
        or _OF_PEERS.search(line.text)
        or re.search(r"\b(raise|except|class|import) ", line.text[: raised.start()])
    ):
        signal = _SIGNAL.search(line.text)
        return (signal[1] or "SIGSEGV") if signal else None
    message = (raised[2] or "") if line.is_code else (raised[2] or "").partition("`")[0]
    stable = one_line(_OF_ONE_RUN.split(f" {message}")[0], 400)[:120].rstrip(" .,:")
    return f"{raised[1]}: {stable}" if stable else raised[1]
