"""One linear layer is enough for the optimizer to leak."""

import torch
from torch import nn


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.linear(inputs), targets)


def build_model() -> nn.Module:
    return Regression()


def make_batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(8, 16, generator=generator), torch.randn(8, 4, generator=generator)
