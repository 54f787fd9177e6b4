"""PyTorch's `fully_shard`: each parameter is a DTensor, split by rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from repro.worker import compat
from repro.worker.sharding.scheme import Exporter, Placement, Scheme
from repro.worker.unsupported import Unsupported


class Fsdp2(Scheme):
    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        fully_shard, precision = compat.fsdp2(self.device)
        if compat.reduce_scatter_sums(self.device):
            self.notes.append("this torch's gloo sums where FSDP2 asks it to average gradients; NCCL does not")
        dtype, mesh = self.job.model.dtype and getattr(torch, self.job.model.dtype), self.mesh()
        units = [each for each in _children_first(module)[:-1] if isinstance(each, self.task.blocks)]
        if self.spec.shard_outer_modules:
            units += self.task.outer_units(module)
        for unit in [*units, module]:
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=self.spec.reshard_after_forward,
                mp_policy=precision(param_dtype=dtype, reduce_dtype=dtype),
            )
        if self.job.model.on_meta:
            module.to_empty(device=self.device)
            self.task.initialize(module)
        return module

    def place(self, parameter: torch.Tensor) -> Placement:
        rows = -(-parameter.shape[0] // self.spec.group_size)
        return Placement("dtensor", self.replica, self.shard * rows * math.prod(parameter.shape[1:]))

    def exporter(self, module: torch.nn.Module) -> Exporter:
        def export() -> Any:
            from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

            if self.job.backend == "gloo" and self.device.type == "cuda":
                raise Unsupported("gloo cannot gather a DTensor that is on a GPU; use scale cpu or full")
            return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

        return "get_model_state_dict()", export

    @contextmanager
    def no_sync(self, module: torch.nn.Module) -> Iterator[None]:
        module.set_requires_gradient_sync(False)
        yield
        module.set_requires_gradient_sync(True)


def _children_first(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [*dict.fromkeys(each for child in module.children() for each in _children_first(child)), module]
