"""The files that a job brings with it, laid out in the worker's temporary folder."""

from __future__ import annotations

from pathlib import Path

from repro.protocol.job import Job

FOLDER = Path(__file__).resolve().parents[2] / "case"


def unpack(job: Job) -> None:
    FOLDER.mkdir(exist_ok=True)
    for name, text in job.files.items():
        (FOLDER / Path(name).name).write_bytes(text.encode())
