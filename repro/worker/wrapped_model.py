"""The model under test, and where its logical tensors lie on this rank."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch

from repro.protocol.job import Job
from repro.protocol.records import ShardSpec, sample_stride
from repro.worker.compilers import Compiler
from repro.worker.models import Task
from repro.worker.sharding import Placement, Scheme

_WRAPPER_NAMES = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")
_LEAST_SAMPLE = 256


@dataclass(frozen=True)
class LocalShard:
    """A parameter or buffer as this rank holds it."""

    piece: ShardSpec
    tensor: torch.Tensor


@dataclass(frozen=True)
class UnwrappedInfo:
    """The model as it was before any wrapper saw it."""

    shapes: dict[str, tuple[int, ...]]
    """Of each parameter and buffer."""
    modules: dict[str, torch.nn.Module]
    parameters: int
    """How many elements they have."""
    sample_limit: int

    @classmethod
    def of(cls, model: torch.nn.Module, job: Job) -> UnwrappedInfo:
        named = list(model.named_parameters(remove_duplicate=False))
        shapes = {name: tuple(tensor.shape) for name, tensor in chain(named, model.named_buffers())}
        limit = job.sample_limit
        if job.pooled_samples:
            limit = min(limit, max(job.pooled_samples // len(named), _LEAST_SAMPLE))
        modules = {name: module for name, module in model.named_modules() if name}
        return cls(shapes, modules, sum(each.numel() for each in model.parameters()), limit)


@dataclass(frozen=True)
class WrappedModel:
    module: torch.nn.Module
    """What training calls: the model inside all of its wrappers."""
    model: torch.nn.Module
    plain: UnwrappedInfo
    task: Task
    scheme: Scheme
    compiler: Compiler
    recorded: bool = True
    """False on a rank whose copy of the model is of no interest."""

    @classmethod
    def unwrapped(cls, model: torch.nn.Module, task: Task, recorded: bool = True) -> WrappedModel:
        return cls(model, model, UnwrappedInfo.of(model, task.job), task, Scheme(task), Compiler(task.job), recorded)

    @property
    def device(self) -> torch.device:
        return self.task.device

    def parameters(self) -> Iterator[LocalShard]:
        """Every parameter; a tied one comes under each of its names."""
        for path, parameter in self.model.named_parameters(remove_duplicate=False) if self.recorded else ():
            tensor = self.compiler.parameter(self.module, path, parameter)
            yield self._held(path, tensor, self.scheme.place(tensor))

    def buffers(self) -> Iterator[LocalShard]:
        for path, buffer in self.model.named_buffers() if self.recorded else ():
            yield self._held(path, self.compiler.buffer(self.module, path, buffer), self.scheme.whole())

    def _held(self, path: str, tensor: torch.Tensor, placement: Placement) -> LocalShard:
        name = _WRAPPER_NAMES.sub("", path)
        local = local_part(tensor)
        shape = tuple(local.shape) if placement.layout == "whole" else self.plain.shapes[name]
        elements = math.prod(shape)
        offset = min(placement.offset, elements)
        piece = ShardSpec(
            name=name,
            shape=shape,
            dtype=str(tensor.dtype).removeprefix("torch."),
            layout=placement.layout,
            local_shape=tuple(local.shape),
            replica=placement.replica,
            offset=offset,
            count=min(local.numel(), elements - offset),
            stride=sample_stride(elements, self.plain.sample_limit),
        )
        return LocalShard(piece, tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's storage. DTensors are never gathered: that crashes over gloo with CUDA tensors."""
    detached = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached
