"""The memory tables of a report."""

from dataclasses import dataclass
from typing import get_args

from repro.analysis.memory_rows import MemoryRow
from repro.protocol.records import MemoryKind
from repro.utils.text import label
from repro.verdict.judge import Verdict

_PEAK_HEADINGS = ["allocated", "needed", "rank 0", "reserved", "result", "fits", "reported", "its result", "deviation"]
_KIND_HEADINGS = ["params", "gathered", "grads", "optimizer", "saved", "temporary", "unattributed"]
_MARKS = {"measured": "", "extrapolated": "~", "out_of_memory": "OOM >"}


@dataclass(frozen=True)
class Table:
    """A name, and then figures."""

    headings: list[str]
    rows: list[list[str]]
    note: str = ""


def memory_tables(verdict: Verdict) -> list[Table]:
    rows = verdict.memory
    results = {each.label: each.result for each in verdict.findings if each.check == "peak_memory"}
    figures = [_figures(row, results.get(label(row.cell, row.variant), "")) for row in rows]
    notes = ["~ extrapolated from three depths"] * any(row.peak and row.peak.basis == "extrapolated" for row in rows)
    notes += ["needed: with no limit"] if any(row.needed for row in rows) else []
    notes += ["its result: the limit applied to the reported figure"] * any(row.reported_result for row in rows)
    tables = [
        _table(["Peak memory, GB", *_PEAK_HEADINGS], figures, "; ".join(notes)),
        _table(["At the peak, GB", *_KIND_HEADINGS], [_kinds(row) for row in rows if row.by_kind]),
    ]
    return [each for each in tables if each.rows]


def measured_figure(row: MemoryRow) -> str:
    return f"{_MARKS[row.peak.basis]}{_gb(row.peak.allocated)}" if row.peak else ""


def reported_figure(row: MemoryRow) -> str:
    return _gb(row.reported) if isinstance(row.reported, int) else row.reported or ""


def _figures(row: MemoryRow, result: str) -> list[str]:
    peak, reported = row.peak, row.reported
    comparable = peak and peak.basis != "out_of_memory" and isinstance(reported, int)
    return [
        label(row.cell, row.variant),
        measured_figure(row),
        _gb(row.needed) if row.needed else "",
        _gb(peak.rank_0) if peak and peak.rank_0 else "",
        _gb(peak.reserved) if peak and peak.reserved else "",
        result if peak else "",
        row.fits or "",
        reported_figure(row),
        row.reported_result or "",
        f"{peak.allocated / int(reported or 1) - 1:+.2%}" if peak and comparable else "",
    ]


def _kinds(row: MemoryRow) -> list[str]:
    return [label(row.cell, row.variant), *(_gb((row.by_kind or {}).get(kind, 0)) for kind in get_args(MemoryKind))]


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _table(headings: list[str], rows: list[list[str]], note: str = "") -> Table:
    """Columns with nothing in them are left out."""
    kept = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return Table([headings[each] for each in kept], [[row[each] for each in kept] for row in rows], note)
