"""The charts of the HTML page, as SVG. Importing this imports Matplotlib, which takes a while."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from repro.analysis.memory_rows import MemoryRow
from repro.protocol.records import MemoryKind
from repro.report.memory import measured_figure, reported_figure
from repro.verdict.chart_data import ByStep

BANDS = {"within": "#dfeaf2", "up to 10 times": "#fdc776", "up to 100 times": "#ec6b2d", "more": "#8c1d18"}
"""The colours of a map, by how far past the limit."""
_EDGES = [0, 1 + 1e-12, 10, 100, 1e9]
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#777777"]
"""They differ to colour-blind eyes too."""
_WIDTH, _HEIGHT, _ROW = 3.9, 2.5, 0.17
_LEAST, _MOST = 1e-3, 1e4
"""An error of 0 and an infinite one are drawn at these shares of the limit."""
_MOST_MARKS, _MOST_LABELS, _LONGEST_LABEL = 30, 48, 26
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "repro",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "legend.frameon": False,
}


class Charts:
    def __init__(self, clean: Callable[[str], str]) -> None:
        """`clean` is applied to every name."""
        self._clean = clean

    def losses(self, by_variant: dict[str, list[float]]) -> str:
        with _drawing() as (axes, svg):
            for index, (name, losses) in enumerate(by_variant.items()):
                marker = "ox"[index % 2] * (len(losses) <= _MOST_MARKS)
                steps, shown = np.arange(1, len(losses) + 1), np.ma.masked_invalid(losses)
                axes.plot(steps, shown, "--" if index else "-", marker=marker, markersize=4, label=self._label(name))
                if broken := [step for step, loss in enumerate(losses, 1) if not math.isfinite(loss)]:
                    axes.axvline(broken[0], color=f"C{index}", linestyle=":", label=f"not finite at step {broken[0]}")
            _by_step(axes, max(map(len, by_variant.values())))
            axes.set_ylabel("loss")
            _legend(axes, 2)
        return svg.getvalue()

    def shares(self, by_check: dict[str, ByStep], steps: int) -> str:
        with _drawing() as (axes, svg):
            drawn = {name: np.clip(list(each.values()), _LEAST, _MOST) for name, each in by_check.items()}
            for (name, shares), marker in zip(by_check.items(), "osD", strict=False):
                axes.plot(list(shares), drawn[name], marker=marker * (len(shares) <= _MOST_MARKS), ms=4, label=name)
            axes.axhline(1, color="black", linestyle="--", linewidth=1, label="limit")
            everything = np.concatenate([[0.1, 10], *drawn.values()])
            low, high = math.floor(math.log10(everything.min())), math.ceil(math.log10(everything.max()))
            ticks = [10.0**power for power in range(low, high + 1)]
            axes.set(yscale="log", ylim=(ticks[0] / 2, ticks[-1] * 2), ylabel="error / limit")
            axes.set_yticks(ticks, [f"{'≤' * (each <= _LEAST)}{'≥' * (each >= _MOST)}{each:g}" for each in ticks])
            axes.minorticks_off()
            _by_step(axes, steps)
            _legend(axes, 4)
        return svg.getvalue()

    def departures(self, by_layer: dict[str, ByStep]) -> str:
        steps, names = max(max(each) for each in by_layer.values()), list(by_layer)
        cells = np.array([[each.get(step, math.nan) for step in range(1, steps + 1)] for each in by_layer.values()])
        with _drawing(0.7 + _ROW * 1.3 * min(len(names), _MOST_LABELS)) as (axes, svg):
            colours, extent = ListedColormap(list(BANDS.values())), (0.5, steps + 0.5, len(names) - 0.5, -0.5)
            bands = BoundaryNorm(_EDGES, len(BANDS))
            axes.imshow(cells.clip(0, _MOST), colours, bands, aspect="auto", interpolation="none", extent=extent)
            labelled = range(0, len(names), -(-len(names) // _MOST_LABELS))
            axes.set_yticks(labelled, [self._label(names[each]) for each in labelled], fontsize=8)
            if len(names) <= _MOST_LABELS:
                axes.hlines(np.arange(len(names)) + 0.5, 0.5, steps + 0.5, "white")
            if steps <= _MOST_LABELS:
                axes.vlines(np.arange(steps) + 0.5, -0.5, len(names) - 0.5, "white")
            axes.spines[:].set_visible(False)
            axes.set_ylim(extent[2:])
            _by_step(axes, steps)
        return svg.getvalue()

    def memory(self, rows: list[MemoryRow], card: int | None) -> str:
        with _drawing(1.6 + _ROW * 3 * len(rows)) as (axes, svg):
            places, left = np.arange(len(rows)), np.zeros(len(rows))
            for kind, colour in zip(get_args(MemoryKind), _COLOURS, strict=True):
                sizes = np.array([_size_of(kind, row) for row in rows]) / 1e9
                if sizes.any():
                    axes.barh(places - 0.19, sizes, 0.36, left, color=colour, label=kind)
                    left = left + sizes
            reported = [_reported_size(row, card) / 1e9 for row in rows]
            if any(reported):
                axes.barh(places + 0.19, reported, 0.36, color="#eeeeee", edgecolor="#555555", label="reported")
            if card:
                axes.axvline(card / 1e9, color="#c8c8c8", linewidth=1.5, zorder=0, label="reporter's card")
            for place, row in enumerate(rows):
                _annotate(axes, left[place], place - 0.19, measured_figure(row) or "not measured")
                _annotate(axes, reported[place], place + 0.19, reported_figure(row))
            axes.set_yticks(places, [self._label(row.variant) for row in rows])
            widest = max(*left, *reported, (card or 0) / 1e9, 1e-3)
            axes.set(xlim=(0, 1.3 * widest), ylim=(len(rows) - 0.4, -0.6), xlabel="peak memory, GB")
            _legend(axes, 2)
        return svg.getvalue()

    def _label(self, name: str) -> str:
        text = self._clean(name)
        return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"


@contextmanager
def _drawing(height: float = _HEIGHT) -> Iterator[tuple[Axes, io.StringIO]]:
    """The SVG is there once the block has ended."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A glyph that our font lacks is for the browser to find.
        matplotlib.rcdefaults()  # The user's own settings may ask for LaTeX.
        matplotlib.rcParams.update(_STYLE)
        figure, svg = Figure(figsize=(_WIDTH, height), layout="constrained"), io.StringIO()
        yield figure.add_subplot(), svg
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _by_step(axes: Axes, steps: int) -> None:
    axes.set(xlabel="step", xlim=(0.5, steps + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _legend(axes: Axes, columns: int) -> None:
    axes.figure.legend(loc="outside upper center", ncols=columns, fontsize=8, columnspacing=1.2)


def _annotate(axes: Axes, size: float, place: float, text: str) -> None:
    axes.annotate(text, (size, place), (3, 0), textcoords="offset points", va="center", fontsize=8)


def _size_of(kind: MemoryKind, row: MemoryRow) -> int:
    return (row.by_kind or {"unattributed": row.peak.allocated if row.peak else 0}).get(kind, 0)


def _reported_size(row: MemoryRow, card: int | None) -> int:
    return (card or 0) if row.reported == "OOM" else row.reported or 0
