"""The benchmark's arguments and variables, as far as a case can honour them."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from repro.case.flags import REFUSED, Flags
from repro.case.schema import LAUNCHER_VARIABLES
from repro.importer.questions import Questions
from repro.protocol.io import names_a_secret
from repro.utils.text import listing

_NAMES = list(Flags.model_fields)
_MOST = {"n_layers": 4096, "block_size": 2**24}
_OF_THE_MACHINE = re.compile(
    r"(LD|SLURM|BASH|UV|PIP)_.*|PYTHON(?!HASHSEED|UNBUFFERED).*|.*PATH|HOME|CC|CXX|ENV|CUDA_VISIBLE_DEVICES|NODE_RANK|.*_IFNAME"
)
_MOST_VARIABLES = 20


def flag_named(word: str) -> list[str]:
    """Those that `word` could stand for, abbreviated as argparse allows."""
    name = word.lstrip("-").replace("-", "_")
    name = Flags.aliases.get(name, name)
    return [name] if name in _NAMES else [each for each in _NAMES if name and each.startswith(name)]


def stated_flags(words: list[str], line: int, questions: Questions) -> dict[str, str]:
    flags: dict[str, str] = {}
    for index, (word, value) in enumerate(_pairs(words, line, questions)):
        names = flag_named(word)
        if not names:
            near = get_close_matches(word[:60].lstrip("-"), _NAMES, 1, 0.8) if index < len(_NAMES) else []
            questions.ask(f"the flag {word} is unknown, and left out" + "".join(f"; is it --{e}?" for e in near), line)
        elif names[1:]:
            questions.ask(f"{word} could be {listing(names).replace(' and ', ' or ')}, and is left out", line)
        else:
            if flags.get(names[0], value) != value:
                questions.ask(f"{word} is given twice; the draft has the last value, {value}", line)
            flags[names[0]] = value
    return flags


def _pairs(words: list[str], line: int, questions: Questions) -> Iterator[tuple[str, str]]:
    stray, index = [], 0
    while index < len(words):
        word, equals, value = words[index].partition("=")
        index += 1
        if not re.match(r"--?[A-Za-z]", word):
            stray.append(words[index - 1])
        elif equals:
            yield word, value
        elif index < len(words) and not words[index].startswith("--"):
            yield word, words[index]
            index += 1
        else:
            yield word, "true"
    if stray:
        questions.ask(f"these words of the command are left out: {' '.join(stray)}", line)


def typed_flags(stated: dict[str, str], line: int, questions: Questions) -> dict[str, Any]:
    flags = {}
    for name, text in stated.items():
        if text == "None":
            continue
        try:
            if "$" in text or not 0 < len(text) <= 200 or (text == "true" and name in ("model_name", "compile")):
                raise ValueError("the report does not give its value")
            value = getattr(Flags.model_validate({name: text}), name)
            if isinstance(value, int) and value > _MOST.get(name, 2**63):
                raise ValueError("it is too large")
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            questions.ask(f"--{name} {text} is left out: {reason}", line)
            continue
        if name not in REFUSED:
            flags[name] = value
    return flags


def kept_variables(stated: dict[str, str], line: int, questions: Questions) -> dict[str, str]:
    """A draft gets run, so it takes no variable that could make a rank load a stranger's code."""
    kept: dict[str, str] = {}
    for name, value in stated.items():
        if name in LAUNCHER_VARIABLES:
            continue
        if names_a_secret(name):
            reason = "it looks like a secret"
        elif "$" in value or "`" in value:
            reason = "the report does not give its value"
        elif _OF_THE_MACHINE.fullmatch(name) or not re.fullmatch(r"[\w,:=+. -]{0,200}", value):
            reason = "it belongs to the reporter's machine"
        elif len(kept) >= _MOST_VARIABLES or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
            reason = "a draft takes only 20, with plain names"
        else:
            kept[name] = value
            continue
        questions.ask(f"the variable {name} is left out: {reason}", line)
    return kept
