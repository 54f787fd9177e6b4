"""One rank, from joining the process group to its last pass."""

from __future__ import annotations

import os
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job, Start, precise_pass
from repro.worker import compat, operators
from repro.worker.build import assemble
from repro.worker.environment import environment
from repro.worker.memory.measure import measure
from repro.worker.probes.precise import calibrate, keep_start
from repro.worker.probes.reload import record_reload
from repro.worker.probes.values import record_values
from repro.worker.recorder import Recorder
from repro.worker.train import Trainer
from repro.worker.unsupported import Unsupported
from repro.worker.virtual_gpu.values import SmallValues
from repro.worker.wrapped_model import WrappedModel, local_part


def run_rank(job: Job, recorder: Recorder) -> None:
    recorder.enter("connect")
    if job.measuring and job.measuring.explain:
        operators.reserve_dispatch_key()
    with operators.observing(SmallValues(recorder.folder)) if job.virtual_gpu else nullcontext():
        _connect_and_train(job, recorder)


def _connect_and_train(job: Job, recorder: Recorder) -> None:
    device = _claim_device(job)
    if job.virtual_gpu:
        dist.init_process_group(job.backend, store=dist.HashStore(), rank=0, world_size=job.ranks)
    elif job.backend == "fake":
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
        start = None
        if job.measuring:
            measure(subject, job.measuring, recorder)
        else:
            recorder.enter("record")
            _start(subject, each.start)
            start = keep_start(subject)
            record_values(Trainer(subject, recorder.enter), recorder)
        _summarize(subject, recorder)
        _wait_for_all(job)
        if job.reload and each.role == "main":
            record_reload(subject, recorder)
            _wait_for_all(job)
        if job.calibrate_up_to:
            recorder.role = precise_pass(each.role)
            calibrate(subject, start, recorder)
            _wait_for_all(job)


def _start(subject: WrappedModel, start: Start) -> None:
    if start == "shared":
        held = (subject.parameters(), subject.buffers())
        parameters, buffers = ([(each.piece, local_part(each.tensor)) for each in kind] for kind in held)
        subject.task.load_start(subject.model, parameters, buffers)


def _summarize(subject: WrappedModel, recorder: Recorder) -> None:
    recorder.enter("record")
    task, executors = subject.task, subject.compiler.executors(subject.module)
    if task.job.compiler.dump_traces and dist.get_rank() == 0:
        subject.compiler.dump_traces(subject.module, recorder.folder / "traces")
    notes = subject.scheme.notes
    summary = records.PassSummary(
        executors.used, executors.fusions, notes, task.loss_dtype, task.draws_random, subject.compiler.given
    )
    write_json(recorder.pass_folder / records.SUMMARY, summary)


def _wait_for_all(job: Job) -> None:
    """No rank may move on, to fail in the next pass or to leave, while a peer is still in this one."""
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


def _environment(device: torch.device) -> records.RankEnvironment:
    if device.type == "cpu":
        return environment()
    free, total = torch.cuda.mem_get_info(device)
    return environment(torch.cuda.get_device_name(device), total, total - free)
