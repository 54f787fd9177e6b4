"""Reads a job, and lays out the case's own files that it carries."""

from pathlib import Path

from repro.protocol import records
from repro.protocol.job import Job

CASE_FOLDER = Path(__file__).resolve().parents[2] / "case"
"""Where the ranks find the case's files. It lies beside the temporary copy of the package that the worker runs from."""


def read_job(folder: Path) -> Job:
    """Return the job in a launch's folder."""
    return Job.from_json((folder / records.JOB).read_text(encoding="utf-8"))


def unpack_case_files(job: Job) -> None:
    """Write the job's files side by side into `CASE_FOLDER`."""
    CASE_FOLDER.mkdir(exist_ok=True)
    for name, text in job.files.items():
        (CASE_FOLDER / Path(name).name).write_bytes(text.encode())
