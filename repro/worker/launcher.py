"""Starts one machine's ranks through PyTorch's elastic launcher, and records how each one ended.

The elastic launcher starts one supervisor for each rank, and the supervisor forks the rank itself.
"""

import importlib
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.registry import load
from repro.worker import startup_tuning
from repro.worker.case_files import read_job, unpack_case_files
from repro.worker.flight_recorder import dump_when_asked, recorder_variables
from repro.worker.rank_log import RankLog, Unsupported
from repro.worker.script.startup import startup_variables, write_sitecustomize
from repro.worker.site_probe import probe_rank, record_node
from repro.worker.virtual_gpu.build import ensure_stand_in
from repro.worker.virtual_gpu.process import rank_variables, wait_for_rank


def launch(folder: Path, node: str = "0", nodes: str = "1", address: str = "127.0.0.1", port: str = "0") -> None:
    """Run this node's ranks of the job in `folder`.

    The nodes meet at `address`, which is that of node 0. With port 0 the kernel picks a port, so that works only
    for a single node.
    """
    threading.Thread(target=_end_with_host, daemon=True).start()
    job = read_job(folder)
    unpack_case_files(job)
    if job.model.family.trains_itself:
        write_sitecustomize()
    if job.virtual_gpu and job.rank_0_only:
        # Its one rank needs no rendezvous, so this process can do without a copy of torch.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE="1")
        _supervise(folder, job, address)
        return
    # Forked ranks share one import of the stack. A process that may have touched CUDA cannot be forked.
    forks = not job.uses_real_gpu
    if job.virtual_gpu:
        with suppress(Unsupported):  # Otherwise every rank would build it. If it fails, they will say why.
            ensure_stand_in()
    if forks and not (job.model.family.trains_itself or job.virtual_gpu):  # Those ranks start new interpreters.
        with startup_tuning.importing_for_fork(job):
            _import_stack(job)
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    is_only_node = nodes == "1"
    config = LaunchConfig(
        min_nodes=int(nodes),
        max_nodes=int(nodes),
        nproc_per_node=job.processes // int(nodes),
        run_id=uuid.uuid4().hex if is_only_node else f"repro-{port}",
        rdzv_backend="c10d" if is_only_node else "static",  # c10d can hang between nodes that share an address.
        rdzv_endpoint=f"{address}:{port}",
        rdzv_configs={"is_host": True} if is_only_node else {"rank": int(node), "timeout": int(job.collective_timeout)},
        local_addr=address if node == "0" else None,
        max_restarts=0,
        monitor_interval=0.1,
        start_method="fork" if forks else "spawn",
    )
    elastic_launch(config, _supervise)(folder, job, address)
    if is_only_node:
        os._exit(0)  # Unloading torch takes a second, and no other node needs our store.


def run_virtual_rank(folder: Path) -> NoReturn:
    """Train in a process that was started with the stand-in for the CUDA libraries loaded."""
    log = RankLog(folder, int(os.environ["RANK"]))
    _exit_after(partial(_train, read_job(folder), log), log)


def _end_with_host() -> None:
    """Kill every rank when standard input closes. The host holds it open for as long as the host lives."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _import_stack(job: Job) -> None:
    """Import torch and the other packages that the job needs, which takes seconds."""
    importlib.import_module("repro.worker.rank")
    load(str(job.model.family.adapter))
    if job.uses_thunder:
        importlib.import_module("repro.worker.compat").import_thunder()


def _supervise(folder: Path, job: Job, address: str) -> None:
    """Run the rank as a child and record how it ended. The elastic launcher reports one failure, but not the first."""
    os.environ["MASTER_ADDR"] = address  # Some releases of torch give the host's name, which need not resolve.
    log = RankLog(folder, int(os.environ["RANK"]))
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_DFL)
    child = os.fork()
    if child == 0:
        _exit_after(partial(_become_rank, folder, job, log), log)
    status = wait_for_rank(child, log.folder) if job.virtual_gpu else os.waitpid(child, 0)[1]
    code = os.waitstatus_to_exitcode(status)
    if job.model.family.trains_itself and code == 0:
        log.finish_pass()
        log.finish()
    write_json(log.folder / records.EXIT, records.Exit(time.time(), code))
    if code or not (log.folder / records.OUTCOME).exists():
        os._exit(1)


def _become_rank(folder: Path, job: Job, log: RankLog) -> None:
    """Redirect this process's output to the rank's folder, and train here or in a new interpreter."""
    output = os.open(log.folder / records.OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    worker = [sys.executable, "-m", "repro.worker"]
    if job.probes_site and os.environ["LOCAL_RANK"] == "0":
        record_node(log.folder)
    if job.keeps_flight_record:
        os.environ.update(recorder_variables(log.folder, needs_log=job.probes_site))
    variables = dict(os.environ)
    if job.virtual_gpu:  # Only a new program can have a library preloaded.
        variables |= rank_variables(job.virtual_gpu, log.folder)
    if job.model.family.trains_itself:  # As under torchrun, a script gets an interpreter that has imported nothing.
        is_watched = job.watches_collectives or job.observes_script or job.keeps_flight_record
        if job.virtual_gpu or job.measuring or is_watched:
            variables |= startup_variables(log.folder)
        os.execve(sys.executable, [*worker, "script", str(folder)], variables)
    if job.virtual_gpu:
        os.execve(sys.executable, [*worker, "virtual-rank", str(folder)], variables)
    _train(job, log)


def _train(job: Job, log: RankLog) -> None:
    log.enable_stack_dumps()
    log.enter("import")
    if job.computes_on_virtual_gpu:
        from repro.worker.virtual_gpu.computing import compute_on_cpu

        compute_on_cpu(log.folder)
    if job.keeps_flight_record:
        dump_when_asked(log.folder)
    _import_stack(job)
    from repro.worker.rank import run_rank

    (probe_rank if job.probes_site else run_rank)(job, log)
    log.finish()


def _exit_after(work: Callable[[], None], log: RankLog) -> NoReturn:
    """Do a rank's work, record any failure, and end the process."""
    code = 1
    try:
        work()
        code = 0
    except BaseException as error:
        log.fail(error)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # Exit handlers of the stack, nvFuser's among them, can abort a rank that succeeded.
