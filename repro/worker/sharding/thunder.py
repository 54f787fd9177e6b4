"""Thunder's own DDP and FSDP. Its FSDP gives every rank an equal block of rows, padding the last ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from repro.worker import compat
from repro.worker.sharding.scheme import Exporter, Placement, Scheme


class ThunderDdp(Scheme):
    def wraps_after_compile(self) -> bool:
        from thunder.distributed import ddp

        return compat.thunder_wraps_after_jit(ddp, self.spec.after_compile)

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        from thunder.distributed import ddp

        return ddp(module, broadcast_from=0, bucket_size_in_mb=self.spec.ddp_bucket_mb)


class ThunderFsdp(Scheme):
    def wraps_after_compile(self) -> bool:
        from thunder.distributed import fsdp

        return compat.thunder_wraps_after_jit(fsdp, self.spec.after_compile)

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        from thunder.distributed import FSDPBucketingStrategy, FSDPType, fsdp

        self._mend_gloo = self.job.training.no_sync and compat.reduce_scatter_sums(self.device)
        if self._mend_gloo:
            self.notes.append("this torch's gloo sums where no_sync asks it to average, so the worker averaged")
        return fsdp(
            module,
            device=self.device,
            sharding_strategy=FSDPType.ZERO3 if self.spec.reshard_after_forward else FSDPType.ZERO2,
            bucketing_strategy=FSDPBucketingStrategy[self.spec.bucketing.upper()],
        )

    def place(self, parameter: torch.Tensor) -> Placement:
        return Placement("rows", self.replica, self.shard * parameter.numel())

    def exporter(self, module: torch.nn.Module) -> Exporter:
        if hasattr(module, "original_state_dict"):
            return "original_state_dict()", module.original_state_dict
        return super().exporter(module)

    @contextmanager
    def no_sync(self, module: torch.nn.Module) -> Iterator[None]:
        with compat.averaging_reduce_scatter() if self._mend_gloo else nullcontext(), module.no_sync():
            yield
