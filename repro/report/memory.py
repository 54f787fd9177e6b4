"""The memory tables of the terminal report."""

from collections.abc import Iterator
from typing import get_args

from rich.text import Text

from repro.base.text import label
from repro.checks.measured.table import MemoryRow
from repro.checks.verdict import Verdict
from repro.contract.records import MemoryKind

STYLES = {"held": "green", "violated": "red", "inconclusive": "yellow"}
_KIND_HEADINGS = ["params", "gathered", "grads", "optimizer", "saved", "temporary", "unattributed"]
_MARKS = {"measured": "", "extrapolated": "~", "out_of_memory": "OOM >"}


def memory_table(verdict: Verdict) -> Iterator[Text]:
    rows = verdict.memory
    if not rows:
        return
    results = {each.label: each.result for each in verdict.findings if each.check == "peak_memory"}
    headings = [
        "Peak memory, GB",
        "allocated",
        "rank 0",
        "reserved",
        "result",
        "fits",
        "reported",
        "result",
        "deviation",
    ]
    yield from _table(headings, [_figures(row, results.get(label(row.cell, row.variant), "")) for row in rows])
    if any(row.peak and row.peak.basis == "extrapolated" for row in rows):
        yield Text("  ~ extrapolated from three depths")
    if explained := [row for row in rows if row.by_kind]:
        yield Text()
        yield from _table(["At the peak, GB", *_KIND_HEADINGS], [_kinds(row) for row in explained])


def _figures(row: MemoryRow, result: str) -> list[str]:
    peak, reported = row.peak, row.reported
    comparable = peak and peak.basis != "out_of_memory" and isinstance(reported, int)
    return [
        label(row.cell, row.variant),
        f"{_MARKS[peak.basis]}{_gb(peak.allocated)}" if peak else "",
        _gb(peak.rank_0) if peak and peak.rank_0 else "",
        _gb(peak.reserved) if peak and peak.reserved else "",
        result if peak else "",
        row.fits or "",
        _gb(reported) if isinstance(reported, int) else reported or "",
        row.reported_result or "",
        f"{peak.allocated / int(reported or 1) - 1:+.2%}" if peak and comparable else "",
    ]


def _kinds(row: MemoryRow) -> list[str]:
    return [label(row.cell, row.variant), *(_gb((row.by_kind or {}).get(kind, 0)) for kind in get_args(MemoryKind))]


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _table(headings: list[str], rows: list[list[str]]) -> Iterator[Text]:
    """Columns with nothing in them are left out."""
    table = [headings, *([f"  {name}", *cells] for name, *cells in rows)]
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for number, (name, *cells) in enumerate(zip(*columns, strict=True)):
        figures = [(cell.rjust(width + 2), STYLES.get(cell, "")) for cell, width in zip(cells, widths[1:], strict=True)]
        line = Text.assemble(name.ljust(widths[0]), *figures, style="" if number else "bold")
        line.rstrip()
        yield line
