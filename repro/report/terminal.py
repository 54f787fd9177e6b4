"""Lays out results for the terminal: the verdict of a run, the table of `repro all` and the result of `shrink`."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from repro.report.console import PlainConsole
from repro.report.view import FindingGroup, MemoryTable, SuiteResult, view_of
from repro.run.folder import RunResult
from repro.utils.text import count, printable

if TYPE_CHECKING:
    from repro.search.minimize import Smallest

_RESULT_STYLES = {"held": "green", "violated": "red", "inconclusive": "yellow"}
_OUTCOME_STYLES = {"as expected": "green", "not as expected": "bold red", "undecided": "yellow", "skipped": "dim"}
_EXIT_CODE_STYLES = {0: "bold green", 1: "bold red", 3: "bold yellow"}
_LABEL_WIDTH = 9


def print_report(result: RunResult, program: str, console: PlainConsole | None = None) -> None:
    """Print the verdict of a run. `program` is the command with which the rerun line starts."""
    console = console or PlainConsole()
    for line in _report_lines(result, program, console.report_width):
        console.print(line, soft_wrap=True)


def report_text(result: RunResult) -> str:
    """Return what `print_report` prints, without colour."""
    text = io.StringIO()
    print_report(result, "repro", PlainConsole(text))
    return text.getvalue()


def print_suite(suite: SuiteResult) -> None:
    """Print a table with a row for each case, and the total."""
    console = PlainConsole()
    console.width = console.report_width
    table = Table(box=None, pad_edge=False)
    for heading in ("Case", "Scale", "Status", "Why"):
        table.add_column(heading, no_wrap=heading != "Why", overflow="fold")
    for row in suite.summary.cases:
        status = row.status.replace("_", " ")
        styled = Text(status.upper() if row.outcome == "not as expected" else status, _OUTCOME_STYLES[row.outcome])
        table.add_row(Text(printable(row.case)), row.scale, styled, Text(printable(row.reason)))
    console.print(table)
    console.print(Text(f"\n{suite.summary.total}. Records are in {printable(str(suite.folder))}"), soft_wrap=True)


def smallest_text(smallest: "Smallest") -> str:
    """Return the result of `repro shrink`: the file that it wrote, what it reduced, and what the bug needs."""
    state = "" if smallest.finished else "; it stopped early, and the same command goes on from here"
    lines = [f"Wrote {smallest.file}, after {count(smallest.probes, 'probe')} at scale {smallest.scale}{state}"]
    reduced = [
        f"without {change.removesuffix(' -> none')}" if " -> none" in change else f"{name}: {change}"
        for name, change in smallest.reduced.items()
    ]
    sections: dict[str, Sequence[object]]
    sections = {"Reduced": reduced, "Necessary": smallest.necessary, "Not known to be necessary": smallest.undecided}
    for heading, entries in sections.items():
        if entries:
            lines += [heading, *(f"  {printable(str(entry))}" for entry in entries)]
    return "\n".join(lines)


def _report_lines(result: RunResult, program: str, width: int) -> Iterator[Text]:
    view = view_of(result)
    yield _wrapped(Text(), view.title, width)
    status = Text(view.status.upper(), _EXIT_CODE_STYLES[result.verdict.exit_code])
    yield _wrapped(status, f"{view.expectation}: {view.reason}", width, hanging=False)
    if view.warning:
        yield Text(textwrap.fill(view.warning, width), "bold red")
    yield Text()
    for block in _finding_lines(view.groups, width), *map(_table_lines, view.tables):
        yield from [*block, Text()]
    for heading, text in view.output:
        yield Text(f"Output of {heading}", "bold")
        yield from [*(Text(f"  {printable(line)}") for line in text.splitlines()), Text()]
    cause = [("Cause", view.cause)] if view.cause else []
    for label, text in [*cause, *(("Where", place) for place in view.where), *view.evidence]:
        yield _wrapped(Text(label.ljust(_LABEL_WIDTH), "bold"), text, width)
    # These two are never wrapped, so that they can be copied.
    for label, text in (("Records", str(result.folder)), ("Rerun", f"{program} {result.description.rerun}")):
        yield Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), printable(text))


def _finding_lines(groups: list[FindingGroup], width: int) -> Iterator[Text]:
    result_width = max(len(row.result) for group in groups for row in group.rows) + 2
    check_width = max(len(row.check) for group in groups for row in group.rows) + 2
    for group in groups:
        if group.heading:
            yield Text(group.heading, "bold")
        for row in group.rows:
            result = (row.result.ljust(result_width), _RESULT_STYLES[row.result])
            yield _wrapped(Text.assemble("  ", result, row.check.ljust(check_width)), row.text, width)


def _table_lines(table: MemoryTable) -> Iterator[Text]:
    rows = [table.headings, *([f"  {name}", *cells] for name, *cells in table.rows)]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for number, (name, *cells) in enumerate(rows):
        sized = zip(cells, widths, strict=True)
        styled = [(cell.rjust(width + 2), _RESULT_STYLES.get(cell, "")) for cell, width in sized]
        line = Text.assemble(name.ljust(name_width), *styled, style="" if number else "bold")
        line.rstrip()
        yield line
    if table.note:
        yield Text(f"  {table.note}")


def _wrapped(lead: Text, text: str, width: int, hanging: bool = True) -> Text:
    """Return the lead followed by the wrapped text. If `hanging` is set, later lines are indented past the lead."""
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
