"""The verdict on one screen."""

import io
import textwrap
from collections.abc import Iterator

from rich.text import Text

from repro.report.console import PlainConsole
from repro.report.memory import Table
from repro.report.view import Group, view_of
from repro.run.folder import RunResult
from repro.utils.text import printable

_STYLES = {"held": "green", "violated": "red", "inconclusive": "yellow"}
_LABEL = 9


def print_report(judged: RunResult, program: str, console: PlainConsole | None = None) -> None:
    console = console or PlainConsole()
    for line in _lines(judged, program, console.report_width):
        console.print(line, soft_wrap=True)


def report_text(judged: RunResult) -> str:
    text = io.StringIO()
    print_report(judged, "repro", PlainConsole(text))
    return text.getvalue()


def _lines(judged: RunResult, program: str, width: int) -> Iterator[Text]:
    sheet, colour = view_of(judged), {0: "green", 1: "red", 3: "yellow"}[judged.verdict.exit_code]
    yield _wrapped(Text(), sheet.title, width)
    yield _wrapped(Text(sheet.status.upper(), f"bold {colour}"), sheet.answer, width, hanging=False)
    if sheet.warning:
        yield Text(textwrap.fill(sheet.warning, width), "bold red")
    yield Text()
    for block in _findings(sheet.groups, width), *map(_table, sheet.tables):
        yield from [*block, Text()]
    rows = [*([("Cause", sheet.cause)] if sheet.cause else []), *(("Where", each) for each in sheet.where)]
    for label, text in rows + sheet.evidence:
        yield _wrapped(Text(label.ljust(_LABEL), "bold"), text, width)
    for label, text in (("Records", str(judged.folder)), ("Rerun", f"{program} {judged.description.rerun}")):
        yield Text.assemble((label.ljust(_LABEL), "bold"), printable(text))  # Never wrapped: they are for copying.


def _findings(groups: list[Group], width: int) -> Iterator[Text]:
    rows = [row for group in groups for row in group.rows]
    results, checks = max(len(each.result) for each in rows) + 2, max(len(each.check) for each in rows) + 2
    for group in groups:
        if group.heading:
            yield Text(group.heading, "bold")
        for row in group.rows:
            lead = Text.assemble("  ", (row.result.ljust(results), _STYLES[row.result]), row.check.ljust(checks))
            yield _wrapped(lead, row.text, width)


def _table(table: Table) -> Iterator[Text]:
    rows = [table.headings, *([f"  {name}", *cells] for name, *cells in table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for number, (name, *cells) in enumerate(rows):
        figures = [(cell.rjust(width + 2), _STYLES.get(cell, "")) for cell, width in zip(cells, widths, strict=True)]
        line = Text.assemble(name.ljust(first), *figures, style="" if number else "bold")
        line.rstrip()
        yield line
    if table.note:
        yield Text(f"  {table.note}")


def _wrapped(lead: Text, text: str, width: int, hanging: bool = True) -> Text:
    indent = " " * len(lead)
    body = textwrap.fill(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent if hanging else "",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return Text.assemble(lead, body[len(indent) :])
