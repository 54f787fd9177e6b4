"""`repro report`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from repro.utils.errors import BadInput


class FormatName(str, Enum):
    markdown = "markdown"
    junit = "junit"
    html = "html"


_BY_SUFFIX = {".xml": FormatName.junit, ".html": FormatName.html, ".htm": FormatName.html}

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, a bundle, or the folder of `repro all`.")]
Format = Annotated[FormatName | None, typer.Option("--format", help="By default markdown, or what --out ends in.")]
Out = Annotated[Path | None, typer.Option(metavar="FILE", help="A new file, in place of standard output.")]


def report(folder: Folder, name: Format = None, out: Out = None) -> None:
    """Print a run's report, to be posted: Markdown, JUnit XML or an HTML page."""
    from repro.bundle.read import judge_folder_or_bundle
    from repro.protocol.io import write_text
    from repro.report.formats import FORMATS
    from repro.report.redacted import RedactedReport
    from repro.report.summary import read_overview
    from repro.run.folder import SUMMARY

    if out and out.exists():
        raise BadInput(f"--out: {out} exists, and is never overwritten")
    chosen = FORMATS[(name or _BY_SUFFIX.get(out.suffix.lower() if out else "", FormatName.markdown)).value]
    if (folder / SUMMARY).is_file():
        text = chosen.of_overview(read_overview(folder))
    else:
        text = chosen.of_run(RedactedReport.of(judge_folder_or_bundle(folder, detailed=True)))
    if out:
        write_text(out, text)
    else:
        sys.stdout.buffer.write(text.encode())  # XML and HTML say that they are UTF-8, whatever the locale.
