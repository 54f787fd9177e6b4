"""One rank of a reporter's own script, run as `python FILE ARGUMENTS` would run it."""

from __future__ import annotations

import os
import runpy
import socket
import sys
from pathlib import Path

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.worker.case_files import FOLDER
from repro.worker.environment import environment
from repro.worker.recorder import Recorder


def run_script(folder: Path) -> None:
    job = Job.from_json((folder / records.JOB).read_text(encoding="utf-8"))
    recorder = Recorder(records.rank_folder(folder, int(os.environ["RANK"])))
    recorder.keep_stacks()
    write_json(recorder.folder / records.ENVIRONMENT, environment("GPU" if job.device == "cuda" else None))
    recorder.enter("script")
    if job.processes == 1:
        _leave_the_store_to_it()
    os.chdir(FOLDER)
    sys.path[0], sys.argv = str(FOLDER), [job.model.name, *job.model.arguments]
    for name in [each for each in sys.modules if each.partition(".")[0] == "repro"]:
        del sys.modules[name]  # Reporters call their own files that too.
    rank = os.getpid()
    try:
        runpy.run_path(str(FOLDER / job.model.name), run_name="__main__")
    except Exception as error:
        if os.getpid() != rank:
            raise
        recorder.fail(error)
        os._exit(1)


def _leave_the_store_to_it() -> None:
    """It may spawn ranks of its own, on its own port, where they would wait for the launcher's store for ever."""
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
