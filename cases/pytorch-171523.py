"""An MLP whose first layer is frozen, split by columns and then by rows."""

from typing import Any

import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Mlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frozen = torch.nn.Linear(16, 32, bias=False).requires_grad_(False)
        self.trained = torch.nn.Linear(32, 4)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (self.trained(self.frozen(inputs).tanh()) - targets).square().mean()


def build_model() -> torch.nn.Module:
    return Mlp()


def parallelize(model: torch.nn.Module, mesh: Any) -> None:
    parallelize_module(model, mesh, {"frozen": ColwiseParallel(), "trained": RowwiseParallel()})


def make_batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(8, 16, generator=generator), torch.randn(8, 4, generator=generator)
