"""Renders a report as one HTML page that needs no other file, no network and no script."""

import base64
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from repro.report.formats import FORMATS
from repro.report.redacted import RedactedReport
from repro.report.view import SuiteResult
from repro.utils.text import count, label, listing, printable
from repro.verdict.chart_data import ByStep, TrainingCurves

_HEATMAP_CAPTIONS = {"forward": "Outputs", "gradients": "Gradients", "update": "Weights after the step"}


@dataclass(frozen=True)
class Chart:
    """A drawn chart with its texts."""

    caption: str
    svg: str
    description: str
    """What the chart shows, for a reader who cannot see it."""

    @property
    def data_url(self) -> str:
        """The SVG as the source of an `img`, from which nothing in it can act on the page."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg.encode()).decode()}"


@dataclass(frozen=True)
class ChartSection:
    """The charts that compare one variant with its reference, step by step."""

    heading: str
    charts: list[Chart]
    heatmaps: list[Chart]
    calibrated: bool


def render_run(report: RedactedReport) -> str:
    """Return the page of one run."""
    result, issue = report.result, report.result.description.issue or ""
    has_charts = result.details.curves or result.verdict.memory
    return _render(
        "report.html",
        report.redact,
        report=report,
        view=report.view,
        exit_code=result.verdict.exit_code,
        issue=issue if re.fullmatch(r"https?://\S+", issue) else None,
        left_out=result.details.curves_left_out,
        **(_draw_charts(report) if has_charts else {"sections": [], "memory": []}),
    )


def render_suite(suite: SuiteResult) -> str:
    """Return the index of a suite, which links to the page in each run folder."""
    return _render("index.html", suite.redact, summary=suite.summary, runs=suite.runs, page=FORMATS["html"].run_file)


def _render(template: str, redact: Callable[[str], str], **values: Any) -> str:
    """Fill in a template. Jinja escapes every value, and the filter `clean` removes secrets and control characters."""
    environment = Environment(
        loader=PackageLoader("repro.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["clean"] = lambda value: "\n".join(map(printable, redact(str(value)).splitlines()))
    return environment.get_template(template).render(values) + "\n"


def _draw_charts(report: RedactedReport) -> dict[str, Any]:
    """Draw every chart, and return the template's values for them."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It warns about its font cache and a read-only home.
    from repro.report.charts import BANDS, ChartDrawer

    draw, details, sections, memory = ChartDrawer(report.line), report.result.details, [], []
    for curves in details.curves:
        charts = [Chart("Loss", draw.losses(curves.losses), _describe_losses(curves))]
        if curves.ratios_by_check:
            svg = draw.error_ratios(curves.ratios_by_check, steps=max(map(len, curves.losses.values())))
            charts.append(Chart("Error against its limit", svg, _describe_error_ratios(curves)))
        heatmaps = [
            Chart(_HEATMAP_CAPTIONS[stage], draw.heatmap(by_layer), _describe_first_excess(by_layer))
            for stage, by_layer in curves.ratios_by_layer.items()
        ]
        sections.append(ChartSection(_heading(curves), charts, heatmaps, curves.calibrated))
    for cell, group in groupby(report.result.verdict.memory, key=lambda row: row.cell):
        rows = list(group)
        description = "Measured above, reported below." if any(row.reported for row in rows) else "As in the tables."
        memory.append(Chart(cell or "Peak memory", draw.memory(rows, details.gpu_memory), description))
    return {"sections": sections, "memory": memory, "bands": BANDS}


def _heading(curves: TrainingCurves) -> str:
    *reference, variant = curves.losses
    heading = " against ".join([label(curves.cell, variant), *reference])
    return heading + {"main": "", "control": ", from one shared start", "float32": ", in float32"}[curves.role]


def _describe_losses(curves: TrainingCurves) -> str:
    return " ".join(f"{name}: from {losses[0]:.4g} to {losses[-1]:.4g}." for name, losses in curves.losses.items())


def _describe_error_ratios(curves: TrainingCurves) -> str:
    """Say where the limit is first passed, but never call an inconclusive check within its limit."""
    decided = {check: ratios for check, ratios in curves.ratios_by_check.items() if check not in curves.undecided}
    if not curves.undecided:
        return _describe_first_excess(decided)
    others = f" The others: {_describe_first_excess(decided)}" if decided else ""
    return f"Inconclusive, whatever is drawn: {listing(curves.undecided)}.{others}"


def _describe_first_excess(by_name: dict[str, ByStep]) -> str:
    """Name the first step at which an error passes its limit, and the checks or layers in which it does."""
    excesses = [(step, name) for name, ratios in by_name.items() for step, ratio in ratios.items() if ratio > 1]
    if not excesses:
        return "Within the limit at every step shown."
    first_step = min(step for step, _ in excesses)
    names = [name for step, name in excesses if step == first_step]
    where = listing(names) if len(names) <= 3 else count(len(names), "layer")
    return f"First past the limit at step {first_step}: {where}."
