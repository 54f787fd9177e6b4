"""One rank, from joining the process group to its last pass."""

from __future__ import annotations

import os
import platform
from datetime import timedelta
from importlib.metadata import distributions

import torch
import torch.distributed as dist

from repro.contract import records
from repro.contract.files import write_json
from repro.contract.job import Job
from repro.contract.privacy import recorded_variables
from repro.worker import compat
from repro.worker.assemble import assemble
from repro.worker.memory.measure import measure
from repro.worker.recorder import Recorder
from repro.worker.unsupported import Unsupported
from repro.worker.values import record_values


def run_rank(job: Job, recorder: Recorder) -> None:
    recorder.enter("connect")
    device = _claim_device(job)
    if job.backend == "fake":
        dist.init_process_group("fake", store=compat.fake_store(), rank=0, world_size=job.ranks)
    else:
        dist.init_process_group(job.backend, timeout=timedelta(seconds=job.collective_timeout))
    write_json(recorder.folder / records.ENVIRONMENT, _environment(device))
    if job.processes > 1:  # NCCL connects at its first collective, and a failure to must not be the variant's.
        dist.all_reduce(torch.zeros(1, device=device))
        if device.type == "cuda":
            torch.cuda.synchronize()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")  # TF32, on GPUs alone.
    torch.manual_seed(job.training.seed)

    subject = assemble(job, device, recorder)
    if subject.compiler.missing:
        write_json(recorder.folder / records.EXECUTORS_MISSING, subject.compiler.missing)
    for each in job.passes:
        recorder.role = each.role
        if job.measuring:
            measure(subject, job.training, job.measuring, recorder)
        else:
            record_values(subject, job, each.start, recorder)
        recorder.enter("record")
        executors = subject.compiler.executors(subject.module)
        if job.compiler.dump_traces and dist.get_rank() == 0:
            subject.compiler.dump_traces(subject.module, recorder.folder / "traces")
        summary = records.Summary(executors.used, executors.fusions, subject.scheme.notes)
        write_json(recorder.pass_folder / records.SUMMARY, summary)
        # No rank may move on, to fail in the next pass or to leave, while a peer is still in this one.
        if job.processes > 1:
            dist.barrier()


def _claim_device(job: Job) -> torch.device:
    if job.device == "cpu":
        return torch.device("cpu")
    needed = int(os.environ["LOCAL_WORLD_SIZE"]) if job.backend == "nccl" else 1
    if not torch.cuda.is_available():
        raise Unsupported(f"torch {torch.__version__} cannot use this machine's GPUs: check the driver's version")
    if torch.cuda.device_count() < needed:
        raise Unsupported(f"this node's ranks need {needed} GPUs, and it has {torch.cuda.device_count()}")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % needed)
    torch.cuda.set_device(device)
    return device


def _environment(device: torch.device) -> records.Environment:
    """Rank 0 lists the packages for all, and each node's first rank its variables."""
    variables = recorded_variables(os.environ) if os.environ["LOCAL_RANK"] == "0" else {}
    found = list(distributions()) if dist.get_rank() == 0 else []
    # Reversed, so that of two copies the one that is imported wins.
    packages = dict(sorted({str(each.metadata["Name"]): each.version for each in reversed(found)}.items()))
    if device.type == "cpu":
        return records.Environment(
            platform.python_version(), packages, f"{platform.machine()} CPU", variables=variables
        )
    free, total = torch.cuda.mem_get_info(device)
    name = torch.cuda.get_device_name(device)
    return records.Environment(platform.python_version(), packages, name, total, total - free, variables)
