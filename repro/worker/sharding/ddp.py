"""PyTorch's DistributedDataParallel."""

from __future__ import annotations

import torch
from torch.nn.parallel import DistributedDataParallel

from repro.worker.sharding.scheme import Scheme


class Ddp(Scheme):
    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        devices = [self.device.index] if self.device.type == "cuda" else None
        return DistributedDataParallel(module, device_ids=devices, bucket_cap_mb=self.spec.ddp_bucket_mb)
