"""What a report complains of: a traceback, or failing that its words."""

import re
from dataclasses import dataclass

from repro.case.invariants import CheckName
from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.signature import OUT_OF_MEMORY, RAISED, quoted_signature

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
_DENIED = re.compile(r"(?:\bno|\bnot|n't|\bwithout|\bnever|\bavoids?|\bprevents?)(?: \w+){0,2} $")
_BESIDE_OOM = {"peak_memory", "completes"}


@dataclass(frozen=True)
class Symptoms:
    checks: dict[CheckName, int]
    """With the line that suggests each."""
    error: str | None
    """The signature."""


def symptoms_of(lines: list[Line], prose: list[Line], questions: Questions) -> Symptoms:
    checks: dict[CheckName, int] = {}
    error, oom = quoted_signature(lines, questions), None
    for line in (each for each in prose if not RAISED.search(each.text) and not each.text.startswith(("|", "["))):
        for clause in _CLAUSES.split(line.text.lower()):
            for check, (subject, predicate) in _WORDS.items():
                if _affirms(subject, clause) and (not predicate or _affirms(predicate, clause)):
                    checks.setdefault(check, line.number)
            oom = oom or (line.number if _affirms(_OOM, clause) else None)
    if oom and error != OUT_OF_MEMORY:
        if error is None and checks.keys() <= _BESIDE_OOM:
            error = OUT_OF_MEMORY
        verb = "counts that" if error == OUT_OF_MEMORY else "does not count that"
        questions.ask(f"the text speaks of running out of memory; the draft {verb} as a symptom", oom)
    expected = _BESIDE_OOM if error == OUT_OF_MEMORY else {"completes"}
    for check in (each for each in checks if error and each not in expected):
        questions.ask(
            f"is the bug rather in {check}? The draft claims only the failure, which ends the run", checks[check]
        )
    return Symptoms(checks, error)


def _affirms(pattern: str, clause: str) -> bool:
    return any(
        not _DENIED.search(clause[max(0, each.start() - 40) : each.start()]) for each in re.finditer(pattern, clause)
    )
