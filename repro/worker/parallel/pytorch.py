"""PyTorch's own parallel strategies: DDP, FSDP1 and FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    FullStateDictConfig,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from torch.nn.parallel import DistributedDataParallel

from repro.protocol.job import Job
from repro.protocol.shards import ShardLocation
from repro.worker import compat
from repro.worker.parallel.base import ParallelStrategy, StateExporter

_FSDP1_STRATEGIES = {
    (False, False): "SHARD_GRAD_OP",
    (False, True): "FULL_SHARD",
    (True, False): "_HYBRID_SHARD_ZERO2",
    (True, True): "HYBRID_SHARD",
}
"""The member of `ShardingStrategy` for each pair of `hybrid` and `reshard_after_forward`."""


class Ddp(ParallelStrategy):
    """`DistributedDataParallel`, under which every rank holds the whole model."""

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        devices = [self.device.index] if self.device.type == "cuda" else None
        wrapped = DistributedDataParallel(module, device_ids=devices, bucket_cap_mb=self.config.ddp_bucket_mb)
        if self.job.backend == "fake":  # The fake all-reduce returns no tensor, and DDP needs one.
            wrapped.register_comm_hook(None, noop_hook)
        return wrapped

    def exporter(self, module: torch.nn.Module) -> StateExporter:
        return "module.state_dict()", module.module.state_dict


class Fsdp1(ParallelStrategy):
    """`FullyShardedDataParallel`, under which each rank holds a flat slice of each unit."""

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        strategy = _FSDP1_STRATEGIES[self.config.hybrid, self.config.reshard_after_forward]
        precision = _precision_options(self.job, None)
        wrapped = FullyShardedDataParallel(
            module,
            sharding_strategy=ShardingStrategy[strategy],
            auto_wrap_policy=self._auto_wrap_policy(),
            device_id=self.device,
            device_mesh=_device_mesh(self.job) if self.config.hybrid else None,
            # Even an empty policy makes FSDP feed float32 to every BatchNorm.
            mixed_precision=MixedPrecision(**precision) if any(precision.values()) else None,
            use_orig_params=True,
        )
        self._offsets = dict(compat.fsdp1_offsets(wrapped))
        return wrapped

    def locate(self, parameter: torch.Tensor) -> ShardLocation:
        if self.config.group_size == 1:
            return self.unsharded
        return ShardLocation("flat", self.replica, self._offsets[parameter])

    def clip_gradients(self, module: torch.nn.Module, max_norm: float) -> torch.Tensor:
        return module.clip_grad_norm_(max_norm)

    def exporter(self, module: torch.nn.Module) -> StateExporter:
        def export() -> Any:
            on_gpu = self.device.type == "cuda"
            config = FullStateDictConfig(offload_to_cpu=on_gpu, rank0_only=on_gpu)
            with FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, config):
                return module.state_dict()

        return "the full state_dict()", export

    def _auto_wrap_policy(self) -> Any:
        bucketing = self.config.bucketing
        # Modules that we do not know may use each other's parameters, so only the blocks become units.
        if bucketing == "block" or (bucketing == "none" and self.job.model.family.has_any_modules):
            return partial(transformer_auto_wrap_policy, transformer_layer_cls=set(self.adapter.blocks))
        if bucketing == "size":
            return partial(size_based_auto_wrap_policy, min_num_params=self.config.bucket_params)
        return lambda **_: True  # Every module becomes a unit.


class Fsdp2(ParallelStrategy):
    """`fully_shard`, under which each parameter is a DTensor that is split by rows, after any tensor parallelism."""

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        fully_shard, precision_policy = compat.fsdp2(self.device)
        if self.device.type == "cpu" and compat.complete_cpu_streams():
            self.notes.append(
                "this torch's CPU streams lack the events that FSDP2 uses, so the worker added empty ones"
            )
        if compat.reduce_scatter_sums(self.device):
            self.notes.append("this torch's gloo sums where FSDP2 asks it to average gradients; NCCL does not")
        module = super().wrap(module)
        mesh = self.mesh_2d["dp"] if self.config.tp_size > 1 else _device_mesh(self.job)
        units = [child for child in _children_first(module)[:-1] if isinstance(child, self.adapter.blocks)]
        if self.config.shard_outer_modules:
            units += self.adapter.outer_units(module)
        for unit in [*units, module]:
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=self.config.reshard_after_forward,
                mp_policy=precision_policy(**_precision_options(self.job, self.adapter.dtype)),
            )
        if self.job.model.on_meta:
            module.to_empty(device=self.device)
            self.adapter.initialize(module)
        return module

    @contextmanager
    def no_sync(self, module: torch.nn.Module) -> Iterator[None]:
        module.set_requires_gradient_sync(False)
        yield
        module.set_requires_gradient_sync(True)


def _precision_options(job: Job, default: torch.dtype | None) -> dict[str, torch.dtype | None]:
    """Return FSDP's `param_dtype` and `reduce_dtype`. As in FSDP, the second defaults to the first."""
    mixed = job.mixed_precision
    param_dtype = getattr(torch, mixed.param_dtype) if mixed.param_dtype else default
    reduce_dtype = getattr(torch, mixed.reduce_dtype) if mixed.reduce_dtype else param_dtype
    return {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}


def _device_mesh(job: Job) -> DeviceMesh:
    """Return the mesh of the data-parallel ranks, which has two dimensions for hybrid sharding."""
    if job.sharding.hybrid:
        shape = (job.dp_size // job.sharding.group_size, job.sharding.group_size)
        return init_device_mesh(job.device, shape, mesh_dim_names=("replicate", "shard"))
    if job.backend == "gloo" and job.device == "cuda":  # `init_device_mesh` would add an NCCL group.
        return DeviceMesh.from_group(dist.group.WORLD, "cuda")
    return init_device_mesh(job.device, (job.dp_size,))


def _children_first(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the module and its descendants, each once and after its own children, as `fully_shard` needs them."""
    descendants = (descendant for child in module.children() for descendant in _children_first(child))
    return [*dict.fromkeys(descendants), module]
