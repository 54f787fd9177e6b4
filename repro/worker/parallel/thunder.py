"""Thunder's own parallel strategies. Thunder is imported only when one is used, since a stack may lack it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from repro.protocol.shards import ShardLocation
from repro.worker import compat
from repro.worker.parallel.base import ParallelStrategy, StateExporter, scale_to_norm


class ThunderDdp(ParallelStrategy):
    """`thunder.distributed.ddp`, under which every rank holds the whole model."""

    def wraps_after_compile(self) -> bool:
        from thunder.distributed import ddp

        return compat.thunder_wraps_after_jit(ddp, self.config.after_compile)

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        from thunder.distributed import ddp

        return ddp(module, broadcast_from=0, bucket_size_in_mb=self.config.ddp_bucket_mb)


class ThunderFsdp(ParallelStrategy):
    """`thunder.distributed.fsdp`, which gives every rank an equal block of rows and pads the last ones."""

    def wraps_after_compile(self) -> bool:
        from thunder.distributed import fsdp

        return compat.thunder_wraps_after_jit(fsdp, self.config.after_compile)

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        from thunder.distributed import FSDPBucketingStrategy, FSDPType, fsdp

        self._gloo_sums = self.job.training.no_sync and compat.reduce_scatter_sums(self.device)
        if self._gloo_sums:
            self.notes.append("this torch's gloo sums where no_sync asks it to average, so the worker averaged")
        return fsdp(
            module,
            device=self.device,
            sharding_strategy=FSDPType.ZERO3 if self.config.reshard_after_forward else FSDPType.ZERO2,
            bucketing_strategy=FSDPBucketingStrategy[self.config.bucketing.upper()],
        )

    def locate(self, parameter: torch.Tensor) -> ShardLocation:
        return ShardLocation.in_padded_rows(self.replica, parameter.shape, self.shard_rank)

    def clip_gradients(self, module: torch.nn.Module, max_norm: float) -> torch.Tensor:
        """Sum the squares over the ranks, since torch would take a rank's plain shards for whole gradients."""
        gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        squares = torch.stack([gradient.norm(dtype=torch.float32) for gradient in gradients]).square().sum()
        dist.all_reduce(squares)
        return scale_to_norm(module, max_norm, squares.sqrt())

    def exporter(self, module: torch.nn.Module) -> StateExporter:
        if hasattr(module, "original_state_dict"):
            return "original_state_dict()", module.original_state_dict
        return super().exporter(module)

    @contextmanager
    def no_sync(self, module: torch.nn.Module) -> Iterator[None]:
        with compat.averaging_reduce_scatter() if self._gloo_sums else nullcontext(), module.no_sync():
            yield
