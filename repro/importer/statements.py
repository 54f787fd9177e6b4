"""Finds the shell statements among a report's prose, prompts and output."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from repro.importer.lines import LONGEST, Line

_PROMPT = re.compile(
    r"\s*(?:(?:\(\S{1,40}\) ?)?(?:\[[^\]]{1,200}\][$#]|[^\s=]{1,200}[$#%]|[$%>\u276f])\s+|[!$](?=[a-z]{4}))?"
)
_OPENING = re.compile(
    r"(?:export\s+)?[A-Za-z_]\w{0,63}=|export\s|unset\s|cd \S+ ?(?:&&|;)|for \w+ in (?!.*:\s*$)|\"?\$\{?\w"
)
LAUNCHER = re.compile(
    r"(?<![\w.-])(?:torchrun|srun|sbatch|mpirun|mpiexec|docker|python[\d.]{0,5})(?=\s|$)|benchmark_litgpt\.py(?=\s+[-\\])"
)
_ASSIGNMENT = re.compile(r"(?<![^\s\"'])[A-Z_][A-Z0-9_]{0,63}=")
_CLOSED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<!\S)#[^\n]*|(["'])""", re.DOTALL)
_CONTINUED = re.compile(r"\\{1,2}(?:\s+#.*)?$")
_MOST_LINES = 100


def statements_in(lines: list[Line], root_prompts: bool = False) -> Iterator[Line]:
    """Each with its continuation lines. With `root_prompts`, a leading `#` is a prompt and no comment."""
    rest = deque(part for line in lines for part in _parts(line))
    while rest:
        line = rest.popleft()
        text = line.text.strip()
        text = text.removeprefix("# ") if root_prompts else text
        if not text.startswith("#") and (start := _start(text)) is not None:
            yield replace(line, text=_completed(text[start:], line.block, rest))


def _parts(line: Line) -> list[Line]:
    """In prose, code spans and the cells of a table stand apart from the words around them."""
    texts = [line.text] if line.is_code else re.split(r"`+|\t(?!\s*-)", line.text)
    return [replace(line, text=each, block=None if texts[1:] else line.block) for each in texts if each.strip()]


def _start(text: str) -> int | None:
    prompt = _PROMPT.match(text)
    after = prompt.end() if prompt else 0
    if _OPENING.match(text, after):
        return after
    launcher = LAUNCHER.search(text, after)
    assignment = launcher and _ASSIGNMENT.search(text, after, launcher.start())
    found = assignment or launcher
    return found.start() if found else None


def _completed(text: str, block: int | None, rest: deque[Line]) -> str:
    for _ in range(_MOST_LINES):
        following = re.sub(r"^> ", "", rest[0].text.strip()) if rest else ""
        quote = next((each.start() for each in _CLOSED.finditer(text) if each[1]), None)
        if quote is not None and text[quote - 1] not in " =\n":  # An apostrophe, or the end of a quotation.
            return text[:quote]
        if not rest or len(text) + len(following) > LONGEST:
            break
        head, newline, last = text.rpartition("\n")
        together = block is not None and rest[0].block == block
        goes_on = together and re.match(r"(# ?)?--[a-z]", following)
        if goes_on and following.startswith("#"):  # A flag that is commented out.
            pass
        elif continued := _CONTINUED.search(last):
            text = f"{head}{newline}{last[: continued.start()]} {following}"
        elif goes_on:  # Its backslashes were lost.
            text = f"{head}{newline}{last.partition(' #')[0]} {following}"
        elif quote is not None or _is_open(text):
            text += f"\n{following}"
        else:
            break
        rest.popleft()
    return text.removesuffix("\\")


def _is_open(text: str) -> bool:
    is_loop = text.startswith("for ") and len(re.findall(r"\bfor \w+ in ", text)) > len(re.findall(r"\bdone\b", text))
    return (is_loop and (" do" in text.replace("\n", " ") or "\n" not in text)) or text.count("=(") > text.count(")")
