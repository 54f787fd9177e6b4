"""What a sharding scheme provides. Used as it is, it shards nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from repro.protocol.records import Layout
from repro.worker.models import Task

Exporter = tuple[str, Callable[[], dict[str, Any]]]
"""The name of a call that gives the whole state, on rank 0 at least, and the call."""


@dataclass(frozen=True)
class Placement:
    layout: Layout
    replica: int
    """Which copy of the model this rank holds a part of."""
    offset: int
    """The row-major index, in the logical tensor, of the first local element."""


class Scheme:
    def __init__(self, task: Task) -> None:
        self.task, self.job, self.spec, self.device = task, task.job, task.job.sharding, task.device
        self.replica, self.shard = divmod(dist.get_rank(), self.spec.group_size)
        self.notes: list[str] = []
        """Where this stack or machine makes the scheme differ from what the job describes."""

    def wraps_after_compile(self) -> bool:
        return self.spec.after_compile

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return module

    def place(self, parameter: torch.Tensor) -> Placement:
        return self.whole()

    def no_sync(self, module: torch.nn.Module) -> AbstractContextManager[Any]:
        """Gradients stay on their rank inside this context. `module` is the outermost wrapper."""
        context: AbstractContextManager[Any] = module.no_sync()
        return context

    def exporter(self, module: torch.nn.Module) -> Exporter:
        return "state_dict()", module.state_dict

    def whole(self) -> Placement:
        return Placement("whole", dist.get_rank(), 0)

    def mesh(self) -> DeviceMesh:
        ranks, size = self.job.ranks, self.spec.group_size
        if self.spec.hybrid:
            return init_device_mesh(self.device.type, (ranks // size, size), mesh_dim_names=("replicate", "shard"))
        if self.job.backend == "gloo" and self.device.type == "cuda":  # Left to itself, the mesh would add NCCL.
            return DeviceMesh.from_group(dist.group.WORLD, "cuda")
        return init_device_mesh(self.device.type, (ranks,))
