"""A site file: where things run."""

from pathlib import Path
from typing import Literal

from repro.base.document import read_document
from repro.base.schema import FORMAT, Schema, parse


class Site(Schema):
    format: int = FORMAT
    runtime: Literal["venv", "current"] = "venv"
    """venv installs the stack from its lock. current uses the running interpreter as it is."""
    launcher: Literal["local"] = "local"


def load_site(path: Path | None) -> Site:
    return Site() if path is None else parse(Site, read_document(path))
