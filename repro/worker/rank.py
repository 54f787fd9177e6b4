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
from repro.worker.assemble import assemble
from repro.worker.recorder import Recorder
from repro.worker.start import load_shared_start
from repro.worker.train import train
from repro.worker.unsupported import Unsupported


def run_rank(job: Job, recorder: Recorder) -> None:
    recorder.enter("connect")
    device = _claim_device(job)
    dist.init_process_group(job.backend, timeout=timedelta(seconds=job.collective_timeout))
    if dist.get_rank() == 0:
        write_json(recorder.folder / records.ENVIRONMENT, _environment(device))
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")  # TF32, on GPUs alone.
    torch.manual_seed(job.training.seed)

    subject = assemble(job, device, recorder)
    for each in job.passes:
        recorder.role = each.role
        recorder.enter("record")
        if each.start == "shared":
            load_shared_start(subject, job)
        train(subject, job, recorder)
        executors = subject.compiler.executors(subject.module)
        summary = records.Summary(
            executors_used=executors.used,
            executors_missing=executors.missing,
            notes=subject.scheme.notes,
            peak_allocated_bytes=torch.cuda.max_memory_allocated() if device.type == "cuda" else None,
        )
        if job.compiler.dump_traces and dist.get_rank() == 0:
            subject.compiler.dump_traces(subject.module, recorder.folder / "traces")
        write_json(recorder.pass_folder / records.SUMMARY, summary)
        # No rank may move on, to fail in the next pass or to leave, while a peer is still in this one.
        dist.barrier()


def _claim_device(job: Job) -> torch.device:
    if job.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() < job.ranks or not torch.cuda.is_available():
        raise Unsupported(f"torch {torch.__version__} cannot use {job.ranks} GPUs here: check the driver's version")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def _environment(device: torch.device) -> records.Environment:
    # Reversed, so that of two copies the one that is imported wins.
    packages = {str(each.metadata["Name"]): each.version for each in reversed(list(distributions()))}
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return records.Environment(platform.python_version(), dict(sorted(packages.items())), name)
