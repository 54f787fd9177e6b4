"""Runs one rank: it joins the process group, builds the model, and trains each pass of the job."""

import os
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job, Pass, precise_pass
from repro.worker import compat, operators, startup_tuning
from repro.worker.capture.high_precision_run import calibrate, copy_start
from repro.worker.capture.recorder import HistoryRecorder, StateChecker, ValueRecorder
from repro.worker.capture.reload import record_reload
from repro.worker.memory.profiler import profile
from repro.worker.rank_log import RankLog, Unsupported
from repro.worker.train import PhaseLogger, Trainer, TrainingObserver
from repro.worker.virtual_gpu.values import SmallValues
from repro.worker.wrapped_model import WrappedModel, build_wrapped_model


def run_rank(job: Job, log: RankLog) -> None:
    """Do all the work of one rank, and raise whatever the stack raises."""
    log.enter("connect")
    if job.measuring and job.measuring.explain:
        operators.reserve_dispatch_key()
    with operators.observing(SmallValues()) if job.virtual_gpu and job.rank_0_only else nullcontext():
        device = _claim_device(job)
        _connect(job, device, log)
        torch.set_float32_matmul_precision("high" if job.uses_tf32 else "highest")
        if not job.allow_tf32:
            torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(job.training.seed)
        model = build_wrapped_model(job, device, log)
        _connect_new_groups(job, device, log)
        if model.compiler.missing_executors:
            write_json(log.folder / records.EXECUTORS_MISSING, model.compiler.missing_executors)
        for training_pass in job.passes:
            _run_pass(model, training_pass, log)


def _claim_device(job: Job) -> torch.device:
    """Return this rank's device, and make it the current one. With gloo, all ranks share the first GPU."""
    if job.device == "cpu":
        return torch.device("cpu")
    needed = int(os.environ["LOCAL_WORLD_SIZE"]) if job.backend == "nccl" else 1
    if not torch.cuda.is_available():
        raise Unsupported(f"torch {torch.__version__} finds no GPU that it can use; `repro doctor --site` says why")
    if torch.cuda.device_count() < needed:
        raise Unsupported(f"this node's ranks need {needed} GPUs, and it has {torch.cuda.device_count()}")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % needed)
    torch.cuda.set_device(device)
    return device


def _connect(job: Job, device: torch.device, log: RankLog) -> None:
    """Join the process group, record the environment, and check that a collective works."""
    if job.virtual_gpu and job.rank_0_only:
        dist.init_process_group(job.backend, store=dist.HashStore(), rank=0, world_size=job.ranks)
    elif job.backend == "fake":
        dist.init_process_group("fake", store=compat.fake_store(), rank=0, world_size=job.ranks)
    else:
        # Thunder's wrappers and device meshes make further groups, and take no timeout for them.
        c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timedelta(seconds=job.collective_timeout)
        dist.init_process_group(job.backend)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        log.write_environment(torch.cuda.get_device_name(device), total, total - free, torch.cuda.current_device())
    else:
        log.write_environment()
    if job.processes > 1:
        _try_collective(dist.group.WORLD, device)


def _connect_new_groups(job: Job, device: torch.device, log: RankLog) -> None:
    """Use each process group that the wrappers have made, in the order of their making, which all ranks share."""
    groups = [group for group in c10d._world.pg_map if group is not dist.group.WORLD and group.size() > 1]
    if groups and job.backend == "nccl" and job.processes > 1:
        log.enter("connect")
        for group in groups:
            _try_collective(group, device)


def _try_collective(group: dist.ProcessGroup, device: torch.device) -> None:
    """Run an all-reduce. NCCL connects a group at its first collective, and a failure there is not the variant's."""
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    if device.type == "cuda":
        torch.cuda.synchronize()


def _run_pass(model: WrappedModel, training_pass: Pass, log: RankLog) -> None:
    """Train from step 1, then reload the state and repeat the pass in a higher precision if the job asks for that."""
    job, start, checker = model.job, None, StateChecker(model)
    log.pass_name, model.adapter.draw_checksum = training_pass.role, 0
    if job.measuring:
        profile(model, job.measuring, log)
    else:
        log.enter("record")
        if training_pass.start == "shared":
            model.adapter.load_start(model.inner, list(model.parameters()), list(model.buffers()))
        start = copy_start(model)
        log.enter("optimizer")
        recorders: list[TrainingObserver] = [ValueRecorder(model, log), HistoryRecorder(model, log), checker]
        if job.checkpoint:
            from repro.worker.capture.checkpoint import Checkpointer  # Importing this part of torch takes time.

            recorders.insert(0, Checkpointer(model, job.checkpoint, log))
        Trainer(model).run(PhaseLogger(log), *recorders, _Tuner(job))
        del recorders  # They hold the optimizer's state, whose memory the calibration needs.
    _write_summary(model, checker, log)
    _wait_for_peers(job)
    if job.reload and training_pass.role == "main":
        record_reload(model, log)
        _wait_for_peers(job)
    if job.calibrate_up_to:
        log.pass_name = precise_pass(training_pass.role)
        calibrate(model, start, log)
        _wait_for_peers(job)


class _Tuner(TrainingObserver):
    """Tells `startup_tuning` when a step has ended."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_step_end(self, step: int) -> None:
        startup_tuning.after_step(self._job)


def _write_summary(model: WrappedModel, checker: StateChecker, log: RankLog) -> None:
    log.enter("record")
    adapter, compiler = model.adapter, model.compiler
    used, fusions = compiler.executors_used(model.module)
    if model.job.compiler.dump_traces and dist.get_rank() == 0:
        compiler.dump_traces(model.module, log.folder / "traces")
    notes, given = model.strategy.notes, compiler.given_executors
    state = (checker.watch.tensor_count, checker.watch.first_nonfinite, adapter.recorded_draws)
    log.finish_pass(records.PassSummary(used, fusions, notes, adapter.loss_dtype, adapter.draws_random, given, *state))


def _wait_for_peers(job: Job) -> None:
    """Wait at a barrier, so that no rank exits, or fails in the next pass, while a peer is still in this one."""
    if job.processes > 1:
        dist.barrier()
