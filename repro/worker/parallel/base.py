"""Defines `ParallelStrategy`, through which the worker wraps a model and finds its shards again."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from repro.protocol.shards import ShardLocation
from repro.worker.dtensor import by_mesh, is_dtensor, locate_dtensor
from repro.worker.models.base import ModelAdapter, local_tensor
from repro.worker.rank_log import Unsupported

StateExporter = tuple[str, Callable[[], dict[str, Any]]]
"""A function that returns the whole state dict, at least on rank 0, preceded by its name for messages."""


class ParallelStrategy:
    """One way to distribute a model over the ranks. The base class applies only any tensor parallelism."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter, self.job, self.config, self.device = adapter, adapter.job, adapter.job.sharding, adapter.device
        # The ranks form groups, each of which holds one replica of the model between them.
        self.replica, self.shard_rank = divmod(dist.get_rank(), self.config.group_size)
        self.unsharded = ShardLocation("whole", replica=dist.get_rank())
        """The location of a tensor of which every rank has its own whole copy."""
        self.notes: list[str] = []
        """Notes for the report on where this stack or machine makes the run differ from what the job describes."""

    def wraps_after_compile(self) -> bool:
        """Return whether `wrap` must be given the compiled module."""
        return self.config.after_compile

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """Distribute the module, and return the module to train."""
        if self.config.tp_size > 1:
            if self.job.backend == "gloo" and self.device.type == "cuda":
                raise Unsupported("gloo cannot move a DTensor that is on a GPU; use scale virtual-gpu or full")
            self.adapter.parallelize(module, self.mesh_2d["tp"])
        return module

    @cached_property
    def mesh_2d(self) -> DeviceMesh:
        """The mesh of all ranks, with data parallelism along `dp` and tensor parallelism along `tp`."""
        return init_device_mesh(self.job.device, (self.job.dp_size, self.config.tp_size), mesh_dim_names=("dp", "tp"))

    def locate(self, parameter: torch.Tensor) -> ShardLocation:
        """Return where this rank's part of a wrapped parameter lies in the whole one."""
        return locate_dtensor(parameter) if is_dtensor(parameter) else self.unsharded

    def clip_gradients(self, module: torch.nn.Module, max_norm: float) -> torch.Tensor:
        """Clip the gradients as a user of this strategy would, and return the norm of all of them before that."""
        first, *others = groups = by_mesh(module.parameters())
        if not others:
            return _whole(torch.nn.utils.clip_grad_norm_(first, max_norm))
        norms = [_whole(torch.nn.utils.clip_grad_norm_(group, math.inf)).to(self.device) for group in groups]
        return scale_to_norm(module, max_norm, torch.stack(norms).norm())

    def no_sync(self, module: torch.nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which gradients stay on their rank. `module` is the outermost wrapper."""
        context: AbstractContextManager[Any] = module.no_sync()
        return context

    def exporter(self, module: torch.nn.Module) -> StateExporter:
        """Return the call by which a user of this strategy would export the trained state."""
        if not any(map(is_dtensor, module.parameters())):
            return "state_dict()", module.state_dict

        def export() -> Any:
            from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

            if self.job.backend == "gloo" and self.device.type == "cuda":
                raise Unsupported("gloo cannot gather a DTensor that is on a GPU; use scale cpu or full")
            return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

        return "get_model_state_dict()", export


def scale_to_norm(module: torch.nn.Module, max_norm: float, norm: torch.Tensor) -> torch.Tensor:
    """Scale the gradients as `clip_grad_norm_` does if it finds this norm, and return the norm."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for parameter in module.parameters():
        if parameter.grad is not None:
            local_tensor(parameter.grad).mul_(factor)
    return norm


def _whole(norm: Any) -> torch.Tensor:
    return norm.full_tensor() if is_dtensor(norm) else norm
