"""The reports that are made for posting. A new format is a file, and a line in `FORMATS`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from repro.protocol.io import write_json, write_text
from repro.report.html import PAGE, html, overview_html
from repro.report.junit import junit, overview_junit
from repro.report.markdown import markdown, overview_markdown
from repro.report.redacted import RedactedReport
from repro.report.summary import SuiteResult
from repro.report.terminal import report_text
from repro.run.folder import VERDICT, RunResult

TEXT = "report.txt"


@dataclass(frozen=True)
class Format:
    file: str
    of_run: Callable[[RedactedReport], str]
    overview_file: str
    of_overview: Callable[[SuiteResult], str]


FORMATS = {
    "markdown": Format("report.md", markdown, "report.md", overview_markdown),
    "junit": Format("junit.xml", junit, "junit.xml", overview_junit),
    "html": Format(PAGE, html, "index.html", overview_html),
}


def write_verdict(judged: RunResult, folder: Path) -> None:
    write_json(folder / VERDICT, judged.verdict)
    write_text(folder / TEXT, report_text(judged))


def write_reports(judged: RunResult, folder: Path) -> None:
    post = RedactedReport.of(judged)
    for each in FORMATS.values():
        write_text(folder / each.file, each.of_run(post))


def write_overview(overview: SuiteResult, folder: Path) -> None:
    for each in FORMATS.values():
        write_text(folder / each.overview_file, each.of_overview(overview))


@contextmanager
def warn_if_reports_fail() -> Iterator[None]:
    """Turn any error in the block into a warning, so that work which only the reports need cannot lose a verdict."""
    try:
        yield
    except Exception as error:
        print(f"repro: not every report was written: {error!r}; `repro report` tries again", file=sys.stderr)
