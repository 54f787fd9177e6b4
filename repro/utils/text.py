"""Wording that messages share."""

import difflib
from collections.abc import Iterable

_LISTED = 12


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest valid choice; where none is near and there are few, all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    few = len(by_folded) <= _LISTED
    nearest = difflib.get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=0.6 if few else 0)
    if nearest:
        return f"did you mean '{by_folded[nearest[0]]}'?"
    return f"choose from {', '.join(by_folded.values())}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listing(words: Iterable[str]) -> str:
    """`a`, `a and b`, `a, b and c`."""
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def label(cell: str | None, variant: str) -> str:
    """A variant's name, with its cell's where there is a matrix. Also its folder."""
    return f"{cell}/{variant}" if cell else variant


def printable(text: str) -> str:
    """Titles and errors are other people's text, and must not steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def size(number: float) -> str:
    """Of bytes, in the unit that fits."""
    return gigabytes(number) if number >= 1e9 else f"{number / 1e6:.1f} MB"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
