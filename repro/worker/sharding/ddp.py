"""PyTorch's DistributedDataParallel."""

from __future__ import annotations

import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from repro.worker.sharding.scheme import Exporter, Scheme


class Ddp(Scheme):
    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        devices = [self.device.index] if self.device.type == "cuda" else None
        wrapped = DistributedDataParallel(module, device_ids=devices, bucket_cap_mb=self.spec.ddp_bucket_mb)
        if self.job.backend == "fake":  # Its all-reduce gives no tensor back, which DDP cannot do without.
            wrapped.register_comm_hook(None, noop_hook)
        return wrapped

    def exporter(self, module: torch.nn.Module) -> Exporter:
        return "module.state_dict()", module.module.state_dict
