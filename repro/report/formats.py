"""The table of report formats, and the functions that write reports into a folder.

A new format is a module in this package and a row of `FORMATS`. The command line reads the table for `--format`, so
this module imports the renderers only when they are used.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from repro.protocol.io import write_json, write_text

if TYPE_CHECKING:
    from repro.report.view import SuiteResult
    from repro.run.folder import RunResult


@dataclass(frozen=True)
class ReportFormat:
    """A format in which reports can be posted."""

    module: str
    """The module that defines `render_run(RedactedReport)` and `render_suite(SuiteResult)`."""
    run_file: str
    """The report's name in a run folder."""
    suite_file: str
    """The report's name in the folder of `repro all`."""
    suffixes: tuple[str, ...]
    """The endings of `--out` that select this format."""

    def render_run(self, result: "RunResult") -> str:
        """Return the redacted report of one run, whose result must have its details."""
        from repro.report.redacted import RedactedReport

        return str(import_module(self.module).render_run(RedactedReport.of(result)))

    def render_suite(self, suite: "SuiteResult") -> str:
        """Return the redacted report of several cases."""
        return str(import_module(self.module).render_suite(suite))


FORMATS = {
    "markdown": ReportFormat("repro.report.markdown", "report.md", "report.md", (".md",)),
    "junit": ReportFormat("repro.report.junit", "junit.xml", "junit.xml", (".xml",)),
    "html": ReportFormat("repro.report.html", "report.html", "index.html", (".html", ".htm")),
}


def format_for(out: Path | None) -> ReportFormat:
    """Return the format that a file's name asks for, and Markdown if it asks for none."""
    return next((row for row in FORMATS.values() if out and out.suffix.lower() in row.suffixes), FORMATS["markdown"])


def write_verdict(result: "RunResult", folder: Path) -> None:
    """Write `verdict.json`, and the terminal's report as `report.txt`. Neither is redacted."""
    from repro.report.terminal import report_text
    from repro.run.folder import VERDICT

    write_json(folder / VERDICT, result.verdict)
    write_text(folder / "report.txt", report_text(result))


def write_reports(result: "RunResult", folder: Path) -> None:
    """Write the report of a run in every format."""
    for report_format in FORMATS.values():
        write_text(folder / report_format.run_file, report_format.render_run(result))


def write_suite_reports(suite: "SuiteResult") -> None:
    """Write the report of a suite into its folder, in every format."""
    for report_format in FORMATS.values():
        write_text(suite.folder / report_format.suite_file, report_format.render_suite(suite))


@contextmanager
def warn_if_reports_fail() -> Iterator[None]:
    """Turn any error in the block into a warning, so that work which only the reports need cannot lose a verdict."""
    try:
        yield
    except Exception as error:
        print(f"repro: not every report was written: {error!r}; `repro report` tries again", file=sys.stderr)
