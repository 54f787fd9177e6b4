"""PyTorch's FullyShardedDataParallel: each rank holds a flat slice of each unit."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

from repro.worker import compat
from repro.worker.sharding.scheme import Exporter, Placement, Scheme

_STRATEGIES = {  # by (hybrid, reshard after forward)
    (False, False): "SHARD_GRAD_OP",
    (False, True): "FULL_SHARD",
    (True, False): "_HYBRID_SHARD_ZERO2",
    (True, True): "HYBRID_SHARD",
}


class Fsdp1(Scheme):
    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        wrapped = FullyShardedDataParallel(
            module,
            sharding_strategy=ShardingStrategy[_STRATEGIES[self.spec.hybrid, self.spec.reshard_after_forward]],
            auto_wrap_policy=self._policy(),
            device_id=self.device,
            device_mesh=self.mesh() if self.spec.hybrid else None,
            use_orig_params=True,
        )
        self._offsets = dict(compat.fsdp1_offsets(wrapped))
        return wrapped

    def place(self, parameter: torch.Tensor) -> Placement:
        if self.spec.group_size == 1:
            return self.whole()
        return Placement("flat", self.replica, self._offsets[parameter])

    def exporter(self, module: torch.nn.Module) -> Exporter:
        def export() -> Any:
            on_gpu = self.device.type == "cuda"
            config = FullStateDictConfig(offload_to_cpu=on_gpu, rank0_only=on_gpu)
            with FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, config):
                return module.state_dict()

        return "the full state_dict()", export

    def _policy(self) -> Any:
        # A workload's modules may use each other's parameters, so only those that it names become units.
        if self.spec.bucketing == "block" or (self.spec.bucketing == "none" and self.job.model.kind == "workload"):
            return partial(transformer_auto_wrap_policy, transformer_layer_cls=set(self.task.blocks))
        if self.spec.bucketing == "size":
            return partial(size_based_auto_wrap_policy, min_num_params=self.spec.bucket_params)
        return lambda **_: True  # Every module is a unit.
