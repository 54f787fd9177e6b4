"""The memory figures in a report's tables and in the benchmark's own output."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from repro.importer.arguments import flag_named
from repro.importer.lines import Line
from repro.importer.questions import Questions

_MOST_COLUMNS, _CAPTION_LINES = 30, 4
_RULE = re.compile(r"[\s|+:=-]+")
_FIGURE = re.compile(r"~?(\d{1,3},\d{3}\.\d{1,6}|\d{1,6}(?:[.,]\d{1,6})?) ?([GM]i?B)?|(OOM)", re.IGNORECASE)
_NONE = re.compile(r"#?n/?a|-+|\?|none|", re.IGNORECASE)
_UNIT = re.compile(r"\b[GM]i?B\b")
_MEMORY = re.compile(r"mem|vram|\b[GM]i?B\b", re.IGNORECASE)
_OTHER = re.compile(r"diff|delta|ratio|%|time|\bms\b|/s|through|token|flop|loss|speed|reserved|latency", re.IGNORECASE)
_SIZES = {"block_size": r"seq|block.size|context", "micro_batch_size": r"micro|mbs|batch", "n_layers": r"layers"}
_RANKS = re.compile(r"#? ?(nodes|gpus|ranks|world.size)", re.IGNORECASE)
_USED = re.compile(r"Memory used: (\d{1,4}(?:\.\d{1,6})?) GB")


@dataclass(frozen=True)
class Figure:
    size: str
    """With its unit, or OOM."""
    labels: list[str]
    """Its column's, then its row's. None for the output of a command."""
    flags: dict[str, str]
    """From columns that are named after one."""
    caption: str
    line: int


def figures_in(lines: list[Line], about_memory: bool, questions: Questions) -> Iterator[Figure]:
    """With `about_memory`, a number is memory unless its labels say otherwise."""
    rows: list[tuple[int, list[str]]] = []
    before: list[Line] = []
    prose = Line(-9, "", False)
    for line in [*lines, Line(0, "end", False)]:
        if _RULE.fullmatch(line.text):
            continue
        cells = _cells(line.text)
        if rows and not (2 <= len(cells) <= _MOST_COLUMNS and line.number - rows[-1][0] <= 2 and _has_figures(cells)):
            yield from _table(rows, _caption(before), about_memory, questions)
            before, rows = before if len(rows) == 1 else [], []
        if 2 <= len(cells) <= _MOST_COLUMNS:
            rows.append((line.number, cells))
        else:
            before = [*before[1 - _CAPTION_LINES :], line]
        if (used := _USED.search(line.text)) and float(used[1]):
            heading = line.text[: used.start()] + (" " + prose.text) * (line.number - prose.number <= 3)
            yield Figure(f"{used[1]} GB", [], {}, heading, line.number)
        prose = prose if line.is_code else line


def _cells(text: str) -> list[str]:
    if "\t" in text or "|" in text:
        cells = text.split("\t") if "\t" in text else text.strip().strip("|").split("|")
    else:
        cells = re.split(r"  +", text.strip())
    return [each.strip(" *`")[:100] for each in cells]


def _has_figures(cells: list[str]) -> bool:
    return any(_FIGURE.fullmatch(each) or (each and _NONE.fullmatch(each)) for each in cells)


def _caption(before: list[Line]) -> str:
    """The paragraph before a table."""
    kept = [each for back, each in enumerate(reversed(before)) if each.number == before[-1].number - back]
    return " ".join(each.text[-500:] for each in reversed(kept) if not each.is_code)


def _table(
    rows: list[tuple[int, list[str]]], caption: str, about_memory: bool, questions: Questions
) -> Iterator[Figure]:
    for line, cells in rows[1:]:
        header = [""] * (len(cells) - len(rows[0][1]) == 1) + rows[0][1]  # An empty corner is lost in pasting.
        columns = list(zip(header, cells, strict=False))
        flags = {flag: cell for title, cell in columns if cell and (flag := _flag(title))}
        words = [
            cell for title, cell in columns if not (_flag(title) or _FIGURE.fullmatch(cell) or _NONE.fullmatch(cell))
        ]
        words += [f"{title} {cell}" for title, cell in columns if _RANKS.fullmatch(title)]
        for title, cell in columns:
            found, own = _FIGURE.fullmatch(cell), " ".join([title, *words])
            if not found or _flag(title) or _RANKS.fullmatch(title) or _OTHER.search(own):
                continue
            around = f"{own} {header[0]} {caption}"
            unit = found[2] or next(iter(_UNIT.findall(around)), None)
            is_memory = (
                found[2]
                or found[3]
                or _MEMORY.search(f"{own} {header[0]}")
                or (
                    not _OTHER.search(header[0])
                    and (_MEMORY.search(caption) or (about_memory and not _OTHER.search(caption)))
                )
            )
            number = found[1] or ""
            in_thousands = "." in number or (unit or "G")[0] in "Mm"
            number = (re.sub(r",(?=\d{3}\b)", "", number) if in_thousands else number).replace(",", ".")
            if not is_memory or not (found[3] or float(number) >= 0.001):
                continue
            if not found[3] and not unit:
                questions.ask("are the table's figures in GB, as the benchmark prints them?", rows[0][0])
            yield Figure("OOM" if found[3] else f"{number} {unit or 'GB'}", [title, *words], flags, caption, line)


def _flag(title: str) -> str | None:
    name = title.lower().replace(" ", "_")
    if flag_named(name) == [name.lstrip("-")] and name != "compile":
        return name.lstrip("-")
    if _MEMORY.search(title) or _OTHER.search(title):
        return None
    return next((flag for flag, words in _SIZES.items() if re.search(words, name)), None)
