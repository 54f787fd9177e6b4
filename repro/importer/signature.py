"""The signature of the failure that a report quotes."""

import re

from repro.importer.lines import Line
from repro.importer.questions import Questions, one_line

OUT_OF_MEMORY = "out of memory"
RAISED = re.compile(r"\b([A-Z]\w{0,60}(?:Error|Exception)|Exception|Unsupported)(?:: +(\S.*)|\s*$)")
_SIGNAL = re.compile(r"\b(SIGSEGV|SIGABRT|SIGBUS|SIGFPE|SIGILL)\b|Segmentation fault")
_NOT_THE_BENCHMARKS = re.compile(
    r"ChildFailed|SignalException|ProcessRaised|CalledProcess|are not (close|equal)|to tolerance"
)
_OF_PEERS = re.compile(r"Dist\w+Error|Rendezvous|by peer|NCCL error|Watchdog")
_OF_ONE_RUN = re.compile(r"""[\s(\['"]{1,3}(?:-?\d|/|[a-z]{1,2}\d+\b|<)\S*|\.\.\.""")
"""Sizes, addresses, paths and a trace's own names: a smaller model has others."""
_TELLING = 30
"""Characters."""


def quoted_signature(lines: list[Line], questions: Questions) -> str | None:
    """A traceback comes before a sentence, and a rank's own error before what its peers say."""
    found: dict[str, tuple[bool, bool, int, bool]] = {}
    for line in lines:
        signature, whole = _of(line)
        in_words = not line.is_code and (
            line is lines[0] or not re.match(r"(\S{1,40}: ?)?[\w.]{1,200}(:|$)", line.text)
        )
        rank = (_OF_PEERS.search(line.text) is not None, in_words, line.number, whole)
        if signature:
            found[signature] = min(rank, found.get(signature, rank))
    ranked = sorted(found, key=found.__getitem__)
    for other in ranked[1:4]:
        questions.ask(f"which failure is the bug? The draft has '{ranked[0]}', not '{other}'", found[other][2])
    for first in (each for each in ranked[:1] if each != OUT_OF_MEMORY):
        of_peers, in_words, number, whole = found[first]
        if of_peers or in_words or not whole:
            why = (
                "may be a peer's"
                if of_peers
                else "is from a sentence"
                if in_words
                else "is the part with no size or path"
            )
            questions.ask(f"does '{first}' tell this failure from any other? It {why}", number)
    return ranked[0] if ranked else None


def _of(line: Line) -> tuple[str | None, bool]:
    """And whether it is all of the message."""
    if re.search(r"OutOfMemoryError|CUDA out of memory", line.text):
        return OUT_OF_MEMORY, True
    raised = RAISED.search(line.text)
    is_source = raised and re.search(r"(\b(raise|except|class|import)|#) ", line.text[: raised.start()])
    if raised is None or is_source or _NOT_THE_BENCHMARKS.search(line.text):
        signal = _SIGNAL.search(line.text)
        return (signal[1] or "SIGSEGV") if signal else None, True
    message = (raised[2] or "") if line.is_code else (raised[2] or "").partition("`")[0]
    first, *others = (one_line(each, 400)[:120].strip(" .,:") for each in _OF_ONE_RUN.split(f" {message}"))
    longest = max(others, key=len, default="")
    if len(first) < _TELLING and len(longest) > max(len(first), _TELLING / 2):
        return longest, False
    return f"{raised[1]}: {first}" if first else raised[1], not others
