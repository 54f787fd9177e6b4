"""Measures a node for `repro doctor --site`: its limits and folders, its GPUs, and collectives with the other nodes.

A part that fails is recorded and ends nothing, so that one job can show several faults. The launcher imports this
module before torch may be imported.
"""

import ctypes
import os
import resource
import shutil
import socket
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from repro.protocol import site_probe
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.protocol.virtual_gpu import c_compiler
from repro.worker.rank_log import RankLog, describe_error

_FOLDER_VARIABLES = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
_CONNECT_TIMEOUT = timedelta(seconds=30)
_GPU_ELEMENTS, _CPU_ELEMENTS = 1 << 26, 1 << 16


def record_node(rank_folder: Path) -> None:
    """Write the facts of this node. This comes before a virtual GPU changes the variables that the site has set."""
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    folders = {name: _why_unusable(Path(os.environ[name])) for name in _FOLDER_VARIABLES if name in os.environ}
    tools = {"a C compiler": c_compiler(), "Python.h": Path(sysconfig.get_path("include"), "Python.h").exists()}
    facts = site_probe.NodeFacts(
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        locked_memory_bytes=None if locked == resource.RLIM_INFINITY else locked,
        unusable_folders={name: reason for name, reason in folders.items() if reason},
        missing_build_tools=[name for name, is_there in tools.items() if not is_there],
        interfaces=[name for _, name in socket.if_nameindex()],
        interface_variables={name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")},
        rdma_adapters=sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        has_rdma_devices=any(Path("/dev/infiniband").glob("uverbs*")),
    )
    write_json(rank_folder / site_probe.NODE_FACTS, facts)


def _why_unusable(folder: Path) -> str | None:
    """Return why a compiler could not write a library into the folder and load it, or None if it could."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return f"{folder} cannot be written: {error.strerror}"
    return f"{folder} is on a disk that is mounted noexec" if os.statvfs(folder).f_flag & os.ST_NOEXEC else None


def probe_rank(job: Job, log: RankLog) -> None:
    """Try this rank's GPU, then connect to the other ranks, and then run an all-reduce with them."""
    import torch.distributed as dist

    log.enter("connect")
    log.write_environment()
    gpu = _probe_gpu(job)
    write_json(log.folder / site_probe.GPU_FACTS, gpu)
    # The ranks meet in the launcher's store first, so that a slow start is not taken for a broken connection.
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timedelta(seconds=job.collective_timeout)))
    store.set(f"site-probe/{rank}", gpu.error or "")
    all_have_gpus = set(store.multi_get([f"site-probe/{peer}" for peer in range(ranks)])) == {b""}
    log.enter("connect")
    try:
        dist.init_process_group("gloo", None, _CONNECT_TIMEOUT, ranks, rank, dist.PrefixStore("gloo", store))
        dist.barrier()
    except RuntimeError as error:
        write_json(log.folder / site_probe.CONNECTION, site_probe.Connection(describe_error(error)))
        return
    write_json(log.folder / site_probe.CONNECTION, site_probe.Connection(None))
    if all_have_gpus:
        log.enter("connect")
        try:
            result = _probe_all_reduce(job)
        except RuntimeError as error:
            result = site_probe.AllReduce(describe_error(error))
        write_json(log.folder / site_probe.ALL_REDUCE, result)
        with suppress(RuntimeError):  # A rank that left now could break a peer's all-reduce.
            dist.barrier()


def _probe_gpu(job: Job) -> site_probe.GpuFacts:
    import torch

    built = torch.version.cuda and (int(torch.version.cuda.split(".")[0]), int(torch.version.cuda.split(".")[1]))
    facts = site_probe.GpuFacts(str(torch.__version__), built or None, _driver_cuda() if job.uses_real_gpu else None)
    if job.device == "cpu":
        return facts
    try:
        torch.cuda.init()
        facts = replace(facts, count=torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        free, total = torch.cuda.mem_get_info()
        facts = replace(facts, name=torch.cuda.get_device_name(), total_bytes=total, free_bytes=free)
        facts = replace(facts, capability=torch.cuda.get_device_capability())
        ones = torch.ones(64, 64, device="cuda")
        is_right = bool((ones @ ones == 64).all())
    except (RuntimeError, AssertionError) as error:  # A build for the CPU raises the second.
        return replace(facts, error=describe_error(error))
    return facts if is_right else replace(facts, error="a product of two matrices came out wrong")


def _driver_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _probe_all_reduce(job: Job) -> site_probe.AllReduce:
    """Sum small integers, which float32 holds exactly, over the job's backend. They differ by rank and by place."""
    import torch
    import torch.distributed as dist

    group = dist.new_group(backend=job.backend, timeout=timedelta(seconds=job.collective_timeout))
    pattern = torch.arange(_GPU_ELEMENTS if job.uses_real_gpu else _CPU_ELEMENTS, device=job.device) % 251
    expected = pattern * job.ranks + job.ranks * (job.ranks - 1) // 2

    def timed_sum() -> tuple[Any, float]:
        values = (pattern + dist.get_rank()).float()
        values[0].item()  # Reading a value waits for the GPU.
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(values, group=group)
        values[0].item()
        return values, time.perf_counter() - began

    timed_sum()
    values, seconds = timed_sum()
    return site_probe.AllReduce(None, values.numel(), int((values != expected).sum()), seconds)
