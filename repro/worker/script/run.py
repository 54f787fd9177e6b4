"""Runs a reporter's script as one rank, and records how it ended."""

import os
import runpy
import socket
import sys
from contextlib import suppress
from pathlib import Path

from repro.protocol import records
from repro.protocol.io import write_json
from repro.worker.case_files import CASE_FOLDER, read_job
from repro.worker.rank_log import RankLog
from repro.worker.script.comparison import failed_comparison
from repro.worker.script.startup import pop_modules_named_like_ours


def run_script(folder: Path) -> None:
    """Be one rank of a reporter's own script, and run it as `python FILE ARGUMENTS` would."""
    job, log = read_job(folder), RankLog(folder, int(os.environ["RANK"]))
    log.enable_stack_dumps()
    log.write_environment(
        f"{job.virtual_gpu.name} (virtual)" if job.virtual_gpu else records.UNNAMED_GPU if job.uses_real_gpu else None
    )
    log.enter("script")
    if job.processes == 1:
        _detach_from_launcher_store()
    os.chdir(CASE_FOLDER)
    sys.path[0], sys.argv = str(CASE_FOLDER), [job.model.name, *job.model.arguments]
    pop_modules_named_like_ours()  # Reporters often have a repro.py of their own, which the script may import.
    rank_pid = os.getpid()
    try:
        runpy.run_path(str(CASE_FOLDER / job.model.name), run_name="__main__")
    except Exception as error:
        if os.getpid() != rank_pid:  # A process that the script forked must not write the rank's outcome.
            raise
        with suppress(Exception):  # The script's own error must be recorded, whatever its operands do.
            if comparison := failed_comparison(error, CASE_FOLDER):
                write_json(log.folder / records.COMPARISON, comparison)
        log.fail(error)
        os._exit(1)


def _detach_from_launcher_store() -> None:
    """Let a script host its own store. Ranks that it spawns itself would otherwise wait for ours for ever."""
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        os.environ["MASTER_PORT"] = str(free_port.getsockname()[1])
