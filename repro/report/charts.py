"""Draws the charts of the HTML page as SVG. This module imports Matplotlib, which is slow, so import it late."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any, get_args

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from repro.analysis.memory import MemoryRow
from repro.protocol.records import MemoryKind
from repro.report.view import measured_peak_text, reported_peak_text
from repro.verdict.chart_data import ByStep

BANDS = {"within": "#dfeaf2", "up to 10 times": "#fdc776", "up to 100 times": "#ec6b2d", "more": "#8c1d18"}
"""The colours of a heatmap, by how far an error is past its limit."""
_BAND_EDGES = [0, 1 + 1e-12, 10, 100, 1e9]
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#777777"]
"""Colours that colour-blind readers can tell apart too."""
_WIDTH, _HEIGHT, _ROW_HEIGHT = 3.9, 2.5, 0.17
_MIN_RATIO, _MAX_RATIO = 1e-3, 1e4
"""Ratios of error to limit are clipped to this range, so that 0 and infinity can be drawn on a log scale."""
_MAX_MARKERS, _MAX_LABELS, _MAX_LABEL_LENGTH = 30, 48, 26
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


class ChartDrawer:
    """Draws charts, each as the text of an SVG. Every name of a variant or a layer first goes through `redact`."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact

    def losses(self, by_variant: dict[str, list[float]]) -> str:
        """Draw each variant's loss by step, and mark the first step at which it is not finite."""
        with _drawing() as (axes, svg):
            for index, (name, losses) in enumerate(by_variant.items()):
                marker = "ox"[index % 2] if len(losses) <= _MAX_MARKERS else ""
                steps, finite = np.arange(1, len(losses) + 1), np.ma.masked_invalid(losses)
                axes.plot(steps, finite, "--" if index else "-", marker=marker, markersize=4, label=self._label(name))
                if broken := [step for step, loss in enumerate(losses, 1) if not math.isfinite(loss)]:
                    axes.axvline(broken[0], color=f"C{index}", linestyle=":", label=f"not finite at step {broken[0]}")
            _set_step_axis(axes, max(map(len, by_variant.values())))
            axes.set_ylabel("loss")
            _add_legend(axes, columns=2)
        return svg.getvalue()

    def error_ratios(self, by_check: dict[str, ByStep], steps: int) -> str:
        """Draw each check's error divided by its limit, by step, on a log scale."""
        with _drawing() as (axes, svg):
            in_view = [0.1, 10.0]
            for (check, ratios), marker in zip(by_check.items(), cycle("osD^v")):
                clipped = np.clip(list(ratios.values()), _MIN_RATIO, _MAX_RATIO)
                marked = len(ratios) <= _MAX_MARKERS
                axes.plot(list(ratios), clipped, marker=marker if marked else "", markersize=4, label=check)
                in_view.extend(clipped)
            axes.axhline(1, color="black", linestyle="--", linewidth=1, label="limit")
            low, high = math.floor(math.log10(min(in_view))), math.ceil(math.log10(max(in_view)))
            ticks = [10.0**power for power in range(low, high + 1)]
            axes.set(yscale="log", ylim=(ticks[0] / 2, ticks[-1] * 2), ylabel="error / limit")
            prefixes = {_MIN_RATIO: "≤", _MAX_RATIO: "≥"}
            axes.set_yticks(ticks, [f"{prefixes.get(tick, '')}{tick:g}" for tick in ticks])
            axes.minorticks_off()
            _set_step_axis(axes, steps)
            _add_legend(axes, columns=4)
        return svg.getvalue()

    def heatmap(self, by_layer: dict[str, ByStep]) -> str:
        """Draw a grid of layers by steps, coloured by how far each error is past its limit."""
        steps, names = max(max(ratios) for ratios in by_layer.values()), list(by_layer)
        grid = np.array([[ratios.get(step, math.nan) for step in range(1, steps + 1)] for ratios in by_layer.values()])
        with _drawing(0.7 + _ROW_HEIGHT * 1.3 * min(len(names), _MAX_LABELS)) as (axes, svg):
            colours, extent = ListedColormap(list(BANDS.values())), (0.5, steps + 0.5, len(names) - 0.5, -0.5)
            bands = BoundaryNorm(_BAND_EDGES, len(BANDS))
            axes.imshow(grid.clip(0, _MAX_RATIO), colours, bands, aspect="auto", interpolation="none", extent=extent)
            labelled = range(0, len(names), math.ceil(len(names) / _MAX_LABELS))
            axes.set_yticks(labelled, [self._label(names[row]) for row in labelled], fontsize=8)
            if len(names) <= _MAX_LABELS:
                axes.hlines(np.arange(len(names)) + 0.5, 0.5, steps + 0.5, "white")
            if steps <= _MAX_LABELS:
                axes.vlines(np.arange(steps) + 0.5, -0.5, len(names) - 0.5, "white")
            axes.spines[:].set_visible(False)
            axes.set_ylim(extent[2:])
            _set_step_axis(axes, steps)
        return svg.getvalue()

    def memory(self, rows: list[MemoryRow], gpu_bytes: int | None) -> str:
        """Draw each variant's peak, stacked by kind, above its reported peak. A line marks the reporter's GPU."""
        with _drawing(1.6 + _ROW_HEIGHT * 3 * len(rows)) as (axes, svg):
            positions, measured = np.arange(len(rows)), np.zeros(len(rows))
            for kind, colour in zip(get_args(MemoryKind), _COLOURS, strict=True):
                sizes = np.array([_bytes_of_kind(row, kind) for row in rows]) / 1e9
                if sizes.any():
                    axes.barh(positions - 0.19, sizes, 0.36, measured, color=colour, label=kind)
                    measured = measured + sizes
            # A reported OOM is drawn as a full GPU.
            reported = [((gpu_bytes if row.reported == "OOM" else row.reported) or 0) / 1e9 for row in rows]
            if any(reported):
                axes.barh(positions + 0.19, reported, 0.36, color="#eeeeee", edgecolor="#555555", label="reported")
            if gpu_bytes:
                axes.axvline(gpu_bytes / 1e9, color="#c8c8c8", linewidth=1.5, zorder=0, label="reporter's GPU")
            for position, row in enumerate(rows):
                _label_bar(axes, measured[position], position - 0.19, measured_peak_text(row) or "not measured")
                _label_bar(axes, reported[position], position + 0.19, reported_peak_text(row))
            axes.set_yticks(positions, [self._label(row.variant) for row in rows])
            widest = max(*measured, *reported, (gpu_bytes or 0) / 1e9, 1e-3)
            axes.set(xlim=(0, 1.3 * widest), ylim=(len(rows) - 0.4, -0.6), xlabel="peak memory, GB")
            _add_legend(axes, columns=2)
        return svg.getvalue()

    def _label(self, name: str) -> str:
        """Return the redacted name, or only its end if it is long."""
        text = self._redact(name)
        return text if len(text) <= _MAX_LABEL_LENGTH else f"…{text[1 - _MAX_LABEL_LENGTH :]}"


@contextmanager
def _drawing(height: float = _HEIGHT) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yield axes to draw on, and a buffer that holds the SVG once the block has ended."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # If Matplotlib's font lacks a glyph, the browser may still have it.
        matplotlib.rcdefaults()  # The user's own settings may ask for LaTeX.
        matplotlib.rcParams.update(_STYLE)
        figure, svg = Figure(figsize=(_WIDTH, height), layout="constrained"), io.StringIO()
        yield figure.add_subplot(), svg
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _set_step_axis(axes: Axes, steps: int) -> None:
    axes.set(xlabel="step", xlim=(0.5, steps + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _add_legend(axes: Axes, columns: int) -> None:
    axes.figure.legend(loc="outside upper center", ncols=columns, fontsize=8, columnspacing=1.2)


def _label_bar(axes: Axes, length: float, position: float, text: str) -> None:
    axes.annotate(text, (length, position), (3, 0), textcoords="offset points", va="center", fontsize=8)


def _bytes_of_kind(row: MemoryRow, kind: MemoryKind) -> int:
    """Return how much of a peak is of one kind. A peak with no breakdown is wholly unattributed."""
    return (row.by_kind or {"unattributed": row.peak.allocated if row.peak else 0}).get(kind, 0)
