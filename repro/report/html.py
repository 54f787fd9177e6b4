"""One page that needs no other file, no network and no script."""

import base64
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from repro.report.redacted import RedactedReport
from repro.report.summary import SuiteResult
from repro.utils.text import count, label, listing, printable
from repro.verdict.chart_data import ByStep, TrainingCurves

PAGE = "report.html"
_MAPS = {"forward": "Outputs", "gradients": "Gradients", "update": "Weights after the step"}


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: str
    says: str
    """For a reader who cannot see it."""

    @property
    def source(self) -> str:
        """As an image, nothing in it can act on the page."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg.encode()).decode()}"


@dataclass(frozen=True)
class Section:
    heading: str
    charts: list[Chart]
    maps: list[Chart]
    calibrated: bool


def html(post: RedactedReport) -> str:
    judged, issue = post.judged, post.judged.description.issue or ""
    drawn: dict[str, Any] = {"sections": [], "memory": []}
    if judged.details.courses or judged.verdict.memory:
        drawn = _draw(post)
    return _render(
        "report.html",
        post.scrub,
        post=post,
        sheet=post.sheet,
        exit_code=judged.verdict.exit_code,
        issue=issue if re.fullmatch(r"https?://\S+", issue) else None,
        left_out=judged.details.courses_left_out,
        **drawn,
    )


def overview_html(overview: SuiteResult) -> str:
    return _render("index.html", overview.scrub, summary=overview.summary, runs=overview.runs, page=PAGE)


def _render(template: str, scrub: Callable[[str], str], **values: Any) -> str:
    def clean(value: object) -> str:
        return "\n".join(map(printable, scrub(str(value)).splitlines()))

    environment = Environment(
        loader=PackageLoader("repro.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["clean"] = clean
    return environment.get_template(template).render(values) + "\n"


def _draw(post: RedactedReport) -> dict[str, Any]:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It tells of its font cache, and of a read-only home.
    from repro.report.charts import BANDS, Charts

    charts, judged, sections, memory = Charts(post.line), post.judged, [], []
    for course in judged.details.courses:
        steps = max(map(len, course.losses.values()))
        own = [Chart("Loss", charts.losses(course.losses), _of_losses(course))]
        if course.shares:
            own.append(Chart("Error against its limit", charts.shares(course.shares, steps), _of_shares(course)))
        maps = [Chart(_MAPS[key], charts.departures(each), _past(each)) for key, each in course.departures.items()]
        sections.append(Section(_heading(course), own, maps, course.calibrated))
    for cell, group in groupby(judged.verdict.memory, key=lambda each: each.cell):
        rows = list(group)
        says = "Measured above, reported below." if any(each.reported for each in rows) else "As in the tables."
        memory.append(Chart(cell or "Peak memory", charts.memory(rows, judged.details.card), says))
    return {"sections": sections, "memory": memory, "bands": BANDS}


def _heading(course: TrainingCurves) -> str:
    *reference, variant = course.losses
    against = "".join(f" against {each}" for each in reference)
    return label(course.cell, variant) + against + ", from one shared start" * (course.role == "control")


def _of_losses(course: TrainingCurves) -> str:
    return " ".join(f"{name}: from {each[0]:.4g} to {each[-1]:.4g}." for name, each in course.losses.items())


def _of_shares(course: TrainingCurves) -> str:
    decided = {check: each for check, each in course.shares.items() if check not in course.undecided}
    if not course.undecided:
        return _past(decided)
    others = f" The others: {_past(decided)}" if decided else ""
    return f"Inconclusive, whatever is drawn: {listing(course.undecided)}.{others}"


def _past(by_name: dict[str, ByStep]) -> str:
    over = list(_first_steps(by_name))
    if not over:
        return "Within the limit at every step shown."
    step = min(each for _, each in over)
    first = [name for name, each in over if each == step]
    return f"First past the limit at step {step}: {listing(first) if len(first) <= 3 else count(len(first), 'layer')}."


def _first_steps(by_name: dict[str, ByStep]) -> Iterator[tuple[str, int]]:
    for name, shares in by_name.items():
        if steps := [step for step, share in shares.items() if share > 1]:
            yield name, min(steps)
