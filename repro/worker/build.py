"""Builds, shards, checkpoints and compiles the model, in the order that the job gives."""

from __future__ import annotations

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from repro.protocol.job import Job
from repro.worker.compilers import COMPILERS
from repro.worker.models import task_of
from repro.worker.recorder import Recorder
from repro.worker.sharding import SCHEMES
from repro.worker.wrapped_model import UnwrappedInfo, WrappedModel


def assemble(job: Job, device: torch.device, recorder: Recorder) -> WrappedModel:
    recorder.enter("build")
    compiler = COMPILERS[job.compiler.kind](job)
    task = task_of(job, device)
    scheme = SCHEMES[job.sharding.kind](task)
    model = task.build(torch.device("meta") if job.model.on_meta else device)
    if job.passes[0].start == "shared":
        task.share_start(model)
    plain = UnwrappedInfo.of(model, job)

    after_compile = scheme.wraps_after_compile()
    if after_compile != job.sharding.after_compile:
        order = "after" if after_compile else "before"
        scheme.notes.append(f"this Thunder can only distribute a model {order} thunder.jit, so that order was used")

    module = model
    if not after_compile:
        recorder.enter("shard")
        module = scheme.wrap(module)
    recorder.enter("compile")
    if job.training.checkpoint_activations:
        apply_activation_checkpointing(module, check_fn=lambda each: isinstance(each, task.blocks))
    module = compiler.compile(module)
    if after_compile:
        recorder.enter("shard")
        module = scheme.wrap(module)
    return WrappedModel(module, model, plain, task, scheme, compiler)
