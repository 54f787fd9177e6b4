"""PyTorch's `fully_shard`: each parameter is a DTensor, split by rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from repro.worker import compat
from repro.worker.model import Block, initialize
from repro.worker.sharding.scheme import Placement, Scheme


class Fsdp2(Scheme):
    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        fully_shard, precision = compat.fsdp2(self.device)
        if compat.reduce_scatter_sums(self.device):
            self.notes.append("this torch's gloo sums where FSDP2 asks it to average gradients; NCCL does not")
        dtype, mesh = getattr(torch, self.job.model.dtype), self.mesh()
        units = [each for each in module.modules() if isinstance(each, Block)]
        if self.spec.shard_outer_modules:
            if not self.job.model.tie_embeddings:  # A tied pair must share a unit, the root.
                units += [module.lm_head, module.transformer.wte]
            units.append(module.transformer.ln_f)
        for unit in [*units, module]:
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=self.spec.reshard_after_forward,
                mp_policy=precision(param_dtype=dtype, reduce_dtype=dtype),
            )
        if self.job.model.on_meta:
            module.to_empty(device=self.device)
            initialize(module)
        return module

    def place(self, parameter: torch.Tensor) -> Placement:
        rows = -(-parameter.shape[0] // self.spec.group_size)
        return Placement("dtensor", self.replica, self.shard * rows * math.prod(parameter.shape[1:]))

    @contextmanager
    def no_sync(self, module: torch.nn.Module) -> Iterator[None]:
        module.set_requires_gradient_sync(False)
        yield
        module.set_requires_gradient_sync(True)
