"""Defines `ParallelStrategy`, through which the worker wraps a model and finds its shards again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol.shards import ShardLocation
from repro.worker.models.base import ModelAdapter

StateExporter = tuple[str, Callable[[], dict[str, Any]]]
"""A function that returns the whole state dict, at least on rank 0, preceded by its name for messages."""


class ParallelStrategy:
    """One way to distribute a model over the ranks. The base class leaves the model as it is."""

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
        return module

    def locate(self, parameter: torch.Tensor) -> ShardLocation:
        """Return where this rank's part of a wrapped parameter lies in the whole one."""
        return self.unsharded

    def no_sync(self, module: torch.nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which gradients stay on their rank. `module` is the outermost wrapper."""
        context: AbstractContextManager[Any] = module.no_sync()
        return context

    def exporter(self, module: torch.nn.Module) -> StateExporter:
        """Return the call by which a user of this strategy would export the trained state."""
        return "state_dict()", module.state_dict
