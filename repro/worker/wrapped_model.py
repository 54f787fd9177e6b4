"""Builds, shards and compiles the model under test, and lists the shards of it that this rank holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from repro.protocol.job import Job
from repro.protocol.shards import ShardLocation, ShardSpec
from repro.worker.compilers import COMPILERS
from repro.worker.compilers.base import Compiler
from repro.worker.models.base import LocalShard, ModelAdapter, dtype_name, local_tensor, make_adapter
from repro.worker.parallel import STRATEGIES
from repro.worker.parallel.base import ParallelStrategy
from repro.worker.rank_log import RankLog, Unsupported

_WRAPPER_NAMES = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")
_SMALLEST_SAMPLE = 256
_MOST_WHOLE_ELEMENTS = 1 << 22
"""A model with more parameters than this is recorded as sketches, and as samples of about this many elements in all."""


@dataclass(frozen=True)
class UnwrappedInfo:
    """What the model looked like before any wrapper changed it."""

    shapes: dict[str, tuple[int, ...]]
    """The whole shape of each parameter and buffer."""
    modules: dict[str, torch.nn.Module]
    parameter_elements: int
    sample_limit: int
    """The largest number of elements that is recorded of one tensor."""
    is_pooled: bool
    """Whether rank 0 writes each snapshot for all ranks, with a sketch of every tensor that is only sampled."""

    @classmethod
    def of(cls, model: torch.nn.Module, job: Job) -> UnwrappedInfo:
        """Describe a model that has not been wrapped yet."""
        parameters = list(model.named_parameters(remove_duplicate=False))
        shapes = {name: tuple(tensor.shape) for name, tensor in chain(parameters, model.named_buffers())}
        limit, samples, sizes = job.sample_limit, job.pooled_samples, [tensor.numel() for _, tensor in parameters]
        if sum(sizes) > _MOST_WHOLE_ELEMENTS or max(sizes) > limit:
            samples = samples or _MOST_WHOLE_ELEMENTS
        if samples:
            limit = min(limit, max(samples // len(parameters), _SMALLEST_SAMPLE))
        modules = {name: module for name, module in model.named_modules() if name}
        return cls(shapes, modules, sum(parameter.numel() for parameter in model.parameters()), limit, bool(samples))


@dataclass(frozen=True)
class WrappedModel:
    """A model inside its parallel strategy and its compiler, with access to its tensors by their original names."""

    module: torch.nn.Module
    """The outermost wrapper, which training calls."""
    inner: torch.nn.Module
    """The module that the adapter built. Wrappers may have changed it in place."""
    unwrapped: UnwrappedInfo
    adapter: ModelAdapter
    strategy: ParallelStrategy
    compiler: Compiler
    is_recorded: bool = True
    """If False, this rank lists no tensors, because its copy of the model only repeats another rank's."""

    @classmethod
    def without_wrappers(cls, model: torch.nn.Module, adapter: ModelAdapter, is_recorded: bool = True) -> WrappedModel:
        """Describe a model that is neither sharded nor compiled."""
        unwrapped = UnwrappedInfo.of(model, adapter.job)
        return cls(model, model, unwrapped, adapter, ParallelStrategy(adapter), Compiler(adapter.job), is_recorded)

    @property
    def job(self) -> Job:
        """The job that the model was built for."""
        return self.adapter.job

    @property
    def device(self) -> torch.device:
        """The device that this rank trains on."""
        return self.adapter.device

    def parameters(self) -> Iterator[LocalShard]:
        """Yield this rank's shard of every parameter. A tied parameter comes once under each of its names."""
        for path, parameter in self.inner.named_parameters(remove_duplicate=False) if self.is_recorded else ():
            tensor = self.compiler.parameter(self.module, path, parameter)
            yield self._shard(path, tensor, self.strategy.locate(tensor))

    def buffers(self) -> Iterator[LocalShard]:
        """Yield every buffer. No strategy shards them."""
        for path, buffer in self.inner.named_buffers() if self.is_recorded else ():
            yield self._shard(path, self.compiler.buffer(self.module, path, buffer), self.strategy.unsharded)

    def _shard(self, path: str, tensor: torch.Tensor, location: ShardLocation) -> LocalShard:
        name = _WRAPPER_NAMES.sub("", path)
        local_shape = tuple(local_tensor(tensor).shape)
        shape = local_shape if location.layout == "whole" else self.unwrapped.shapes[name]
        spec = ShardSpec.at(location, name, shape, dtype_name(tensor.dtype), local_shape, self.unwrapped.sample_limit)
        return LocalShard(spec, tensor)


def build_wrapped_model(job: Job, device: torch.device, log: RankLog) -> WrappedModel:
    """Build the model, then shard, checkpoint and compile it in the order that the job gives."""
    log.enter("build")
    compiler = COMPILERS[job.compiler.kind](job)
    adapter = make_adapter(job, device)
    strategy = STRATEGIES[job.sharding.kind](adapter)
    strategy.notes = compiler.notes  # The summary of a pass has one list, to which both add.
    module = model = adapter.build(torch.device("meta") if job.model.on_meta else device)
    if job.passes[0].start == "shared":
        adapter.share_start(model)
    unwrapped = UnwrappedInfo.of(model, job)

    shards_last = strategy.wraps_after_compile()
    if shards_last != job.sharding.after_compile:
        order = "after" if shards_last else "before"
        strategy.notes.append(f"this Thunder can only distribute a model {order} thunder.jit, so that order was used")
    if not shards_last:
        log.enter("shard")
        module = strategy.wrap(module)
    log.enter("compile")
    if compiler.wraps_checkpoints:
        if not adapter.blocks:
            raise Unsupported("checkpoint_activations needs a model with blocks, which a workload lists in BLOCKS")
        apply_activation_checkpointing(module, check_fn=lambda submodule: isinstance(submodule, adapter.blocks))
    module = compiler.compile(module)
    if shards_last:
        log.enter("shard")
        module = strategy.wrap(module)
    return WrappedModel(module, model, unwrapped, adapter, strategy, compiler)
