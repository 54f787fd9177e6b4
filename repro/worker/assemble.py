"""Builds, shards, checkpoints and compiles the model, in the order that the job gives."""

from __future__ import annotations

from itertools import chain

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from repro.contract.job import Job
from repro.worker.compilers import COMPILERS
from repro.worker.model import Block, build_model
from repro.worker.recorder import Recorder
from repro.worker.sharding import SCHEMES
from repro.worker.subject import Subject

_LEAST_SAMPLE = 256


def assemble(job: Job, device: torch.device, recorder: Recorder) -> Subject:
    recorder.enter("build")
    scheme = SCHEMES[job.sharding.kind](job, device)
    compiler = COMPILERS[job.compiler.kind](job)
    model = build_model(job.model, torch.device("meta") if job.model.on_meta else device)
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
    sample_limit = job.sample_limit
    if job.pooled_samples:
        share = job.pooled_samples // len(list(model.named_parameters(remove_duplicate=False)))
        sample_limit = min(sample_limit, max(share, _LEAST_SAMPLE))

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
        apply_activation_checkpointing(module, check_fn=lambda each: isinstance(each, Block))
    module = compiler.compile(module)
    if after_compile:
        recorder.enter("shard")
        module = scheme.wrap(module)
    return Subject(module, model, shapes, scheme, compiler, device, sample_limit)
