"""Gets the bytes of a report from a file, from standard input or from an issue on GitHub."""

import os
import re
import sys
import urllib.request
from http.client import HTTPException
from pathlib import Path

from repro.importer.report import MAX_REPORT_BYTES, Report, read_report
from repro.utils.errors import BadInput, CannotRun
from repro.utils.yaml_file import read_bytes

_ISSUE_URL = re.compile(r"https://(?:www\.)?github\.com/([\w-]+/\w[\w.-]*)/issues/(\d+)/?(?:[?#].*)?")


def source_name(source: str) -> str:
    """Return what messages call a source."""
    return "standard input" if source == "-" else source


def case_name(source: str) -> str:
    """Return a name for the case that is drafted from a source, such as `pytorch-163193`."""
    issue = _ISSUE_URL.fullmatch(source)
    name = f"{issue[1].partition('/')[2]}-{issue[2]}" if issue else Path(source).stem
    return re.sub(r"[^A-Za-z0-9]+", "-", name)[:60].strip("-") or "report"


def read_local_report(source: str) -> Report:
    """Read the report in a file, or on standard input if the source is `-`."""
    raw = sys.stdin.buffer.read(MAX_REPORT_BYTES + 1) if source == "-" else read_bytes(Path(source), MAX_REPORT_BYTES)
    return read_report(raw, source_name(source))


def read_any_report(source: str) -> Report:
    """Read a report as `read_local_report` does, or fetch the title and the text of the issue at a URL."""
    if not re.match(r"https?://", source):
        return read_local_report(source)
    if (issue := _ISSUE_URL.fullmatch(source)) is None:
        raise BadInput(f"{source} is not the URL of an issue, such as https://github.com/OWNER/NAME/issues/1")
    url = f"{os.environ.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{issue[1]}/issues/{issue[2]}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return read_report(response.read(MAX_REPORT_BYTES + 1), source)
    except (OSError, HTTPException) as error:
        advice = "save it with `gh issue view URL --json title,body,url,createdAt`, and name that file"
        raise CannotRun(f"could not fetch {source} ({error}); {advice}") from None
