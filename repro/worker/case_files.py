"""Reads a job, lays out the case's own files that it carries, and runs one of them as a script."""

import os
import runpy
import socket
import sys
from pathlib import Path

from repro.protocol import records
from repro.protocol.job import Job
from repro.worker.rank_log import RankLog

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


def run_script(folder: Path) -> None:
    """Be one rank of a reporter's own script, and run it as `python FILE ARGUMENTS` would."""
    job, log = read_job(folder), RankLog(folder, int(os.environ["RANK"]))
    log.enable_stack_dumps()
    log.write_environment("GPU" if job.device == "cuda" else None)
    log.enter("script")
    if job.processes == 1:
        _detach_from_launcher_store()
    os.chdir(CASE_FOLDER)
    sys.path[0], sys.argv = str(CASE_FOLDER), [job.model.name, *job.model.arguments]
    for module in [name for name in sys.modules if name.partition(".")[0] == "repro"]:
        del sys.modules[module]  # Reporters often have a repro.py of their own, which the script may import.
    rank_pid = os.getpid()
    try:
        runpy.run_path(str(CASE_FOLDER / job.model.name), run_name="__main__")
    except Exception as error:
        if os.getpid() != rank_pid:  # A process that the script forked must not write the rank's outcome.
            raise
        log.fail(error)
        os._exit(1)


def _detach_from_launcher_store() -> None:
    """Let a script host its own store. Ranks that it spawns itself would otherwise wait for ours for ever."""
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        os.environ["MASTER_PORT"] = str(free_port.getsockname()[1])
