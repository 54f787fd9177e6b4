"""Starts one machine's ranks through PyTorch's elastic launcher."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.worker import case_files, startup_tuning
from repro.worker.recorder import Recorder
from repro.worker.virtual_gpu.process import rank_variables, wait_for_rank


def launch(folder: Path, node: str = "0", nodes: str = "1", address: str = "127.0.0.1", port: str = "0") -> None:
    """The nodes meet at `address`, which is node 0's. With port 0, which only one node can use, the kernel picks."""
    threading.Thread(target=_end_with_host, daemon=True).start()
    job = _read_job(folder)
    case_files.unpack(job)
    if job.virtual_gpu:  # Its one process meets no other, and this one need not hold a copy of torch.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE="1")
        _supervise(folder, job, address)
        return
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # Forked ranks share one import. A process that may have touched CUDA cannot be forked.
    fork = job.device == "cpu"
    if fork and job.model.kind != "script":
        _import_stack(job)
        startup_tuning.before_forking(job)
    alone = nodes == "1"
    config = LaunchConfig(
        min_nodes=int(nodes),
        max_nodes=int(nodes),
        nproc_per_node=job.processes // int(nodes),
        run_id=uuid.uuid4().hex if alone else f"repro-{port}",
        rdzv_backend="c10d" if alone else "static",  # c10d can hang between nodes that share an address.
        rdzv_endpoint=f"{address}:{port}",
        rdzv_configs={"is_host": True} if alone else {"rank": int(node), "timeout": int(job.collective_timeout)},
        local_addr=address if node == "0" else None,
        max_restarts=0,
        monitor_interval=0.1,
        start_method="fork" if fork else "spawn",
    )
    elastic_launch(config, _supervise)(folder, job, address)
    if alone:
        os._exit(0)  # Taking torch apart takes a second, and no peer needs our store.


def be_virtual_rank(folder: Path) -> NoReturn:
    """Train in a process that was started with the stand-in for the CUDA libraries loaded."""
    recorder = Recorder(records.rank_folder(folder, 0))
    _exit_after(partial(_train, _read_job(folder), recorder), recorder)


def _read_job(folder: Path) -> Job:
    return Job.from_json((folder / records.JOB).read_text(encoding="utf-8"))


def _end_with_host() -> None:
    """The host holds our standard input open. If it dies, however it dies, so does every rank."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _import_stack(job: Job) -> None:
    importlib.import_module("repro.worker.rank")
    importlib.import_module("repro.worker.models").task_class(job)
    if job.uses_thunder:
        importlib.import_module("thunder")


def _supervise(folder: Path, job: Job, address: str) -> None:
    """Run the rank as a child and record how it ended: the elastic launcher reports one failure, not the first."""
    os.environ["MASTER_ADDR"] = address  # Some releases give the host's name, which need not resolve.
    rank = int(os.environ["RANK"])
    recorder = Recorder(records.rank_folder(folder, rank))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    child = os.fork()
    if child == 0:
        _exit_after(partial(_be_rank, folder, job, recorder), recorder)
    status = wait_for_rank(child, recorder.folder) if job.virtual_gpu else os.waitpid(child, 0)[1]
    code = os.waitstatus_to_exitcode(status)
    if job.model.kind == "script" and code == 0:
        write_json(recorder.pass_folder / records.SUMMARY, records.PassSummary([], 0, []))
        recorder.finish()
    write_json(recorder.folder / records.EXIT, records.Exit(time.time(), code))
    if code or not (recorder.folder / records.OUTCOME).exists():
        os._exit(1)


def _be_rank(folder: Path, job: Job, recorder: Recorder) -> None:
    output = os.open(recorder.folder / records.OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    worker = [sys.executable, "-m", "repro.worker"]
    if job.model.kind == "script":  # In an interpreter that has imported nothing, as under torchrun.
        os.execv(sys.executable, [*worker, "script", str(folder)])
    if job.virtual_gpu:  # Only a new program can have a library preloaded.
        variables = os.environ | rank_variables(job.virtual_gpu, recorder.folder)
        os.execve(sys.executable, [*worker, "virtual-rank", str(folder)], variables)
    _train(job, recorder)


def _train(job: Job, recorder: Recorder) -> None:
    recorder.keep_stacks()
    recorder.enter("import")
    _import_stack(job)
    from repro.worker.rank import run_rank

    startup_tuning.with_room_for_frames(lambda: run_rank(job, recorder))
    recorder.finish()


def _exit_after(work: Callable[[], None], recorder: Recorder) -> NoReturn:
    """Do a rank's work, record any failure, and end the process."""
    code = 1
    try:
        work()
        code = 0
    except BaseException as error:
        recorder.fail(error)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # Exit handlers of the stack, nvFuser's among them, can abort a rank that succeeded.
