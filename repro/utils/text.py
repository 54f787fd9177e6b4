"""Small helpers for wording messages."""

import difflib
from collections.abc import Iterable
from itertools import groupby

_LISTED = 12
"""The largest number of choices that a message lists in full."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "did you mean ...?" if a choice is close to the word. Otherwise list the choices, or some of many."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=0.6):
        return f"did you mean '{by_folded[nearest[0]]}'?"
    listed, more = list(by_folded.values())[:_LISTED], len(by_folded) - _LISTED
    return f"choose from {', '.join(listed)}" + (f" and {more} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 rank` or `2 ranks`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listing(words: Iterable[str]) -> str:
    """Join one or more words as `a`, `a and b` or `a, b and c`."""
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def label(cell: str | None, variant: str) -> str:
    """Return a variant's name, after its cell's if the case has a matrix. This is also the variant's folder."""
    return f"{cell}/{variant}" if cell else variant


def printable(text: str) -> str:
    """Replace unprintable characters with spaces, so that other people's text cannot control a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def size(number: float) -> str:
    """Format a number of bytes in GB, or in MB if it is below 1 GB."""
    return gigabytes(number) if number >= 1e9 else f"{number / 1e6:.1f} MB"


def gigabytes(size: float) -> str:
    """Format a number of bytes in decimal gigabytes."""
    return f"{size / 1e9:.2f} GB"


def rank_list(ranks: Iterable[int]) -> str:
    """Return a phrase such as "rank 3" or "ranks 0-6 and 8", in which three or more neighbours form a range."""
    ordered, parts = sorted(ranks), []
    for _, neighbours in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in neighbours]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listing(parts)}"
