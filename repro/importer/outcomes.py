"""Reads from the words around a command or a block whether the reporter says that it works or that it fails."""

import re
from bisect import bisect_left
from typing import Literal

from repro.importer.report import Line

StatedOutcome = Literal["works", "fails"]

_DENIED_FAILURE = re.compile(r"\b(?:no|without|not|n't)(?: an?y?)? (?:problem|error|issue|crash|fail|hang|oom)\w*")
_DENIED_SUCCESS = re.compile(r"(?:\bnot|n't|\bnever|\bno longer) (?:work|pass|succeed|run|train|finish)\w*")
_WORKS = re.compile(r"\b(?:work(?:s|ed|ing|around)?|pass(?:es|ed)|succe\w+|fine|ok|trains|expected?|fix(?:e[sd])?)\b")
_FAILS = re.compile(r"\b(?:fail\w*|crash\w*|hangs?|breaks?|broken|raises?|throws?|oom)\b|error|out of memory")
_LINES_BEFORE = 3


def outcome_in(text: str) -> StatedOutcome | None:
    """Return what one line says, or None if it says neither or both."""
    text = _DENIED_SUCCESS.sub(" fails ", _DENIED_FAILURE.sub(" works ", text.lower()))
    works, fails = bool(_WORKS.search(text)), bool(_FAILS.search(text))
    return None if works == fails else "works" if works else "fails"


def stated_outcome(number: int, lines: list[Line]) -> StatedOutcome | None:
    """Return what the report says of the command or the block that begins on a line.

    That is what a comment on or above the line says, or else a sentence such as "This one trains." after its block,
    or else the nearest of the lines of prose before its block.
    """
    first = last = index = min(bisect_left(lines, number, key=lambda line: line.number), len(lines) - 1)
    line = lines[index]
    if not line.is_code:
        return outcome_in(re.sub(r"`[^`]*`", " ", line.text))
    while first and lines[first - 1].block == line.block:
        first -= 1
    while last + 1 < len(lines) and lines[last + 1].block == line.block:
        last += 1
    texts = [line.text.partition(" #")[2]]
    texts += [above.text for above in lines[max(first, index - 1) : index] if above.text.lstrip().startswith("#")]
    texts += [below.text for below in lines[last + 1 : last + 2] if _refers_back(below)]
    for above in reversed(lines[max(1, first - _LINES_BEFORE) : first]):
        if above.is_code or _refers_back(above):
            break
        texts.append(above.text)
    return next(filter(None, map(outcome_in, texts)), None)


def _refers_back(line: Line) -> bool:
    return not line.is_code and bool(re.fullmatch(r"(This|That|It|These)\b.{0,40}[^:]", line.text.strip()))
