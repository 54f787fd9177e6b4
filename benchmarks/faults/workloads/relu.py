"""Kinks, small tensors, and a loss in the model's own dtype."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Sequential(nn.Linear(24, 24), nn.ReLU()) for _ in range(3)]
        self.layers = nn.ModuleList([*hidden, nn.Linear(24, 1)])

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        for layer in self.layers:
            values = layer(values)
        return nn.functional.mse_loss(values, targets)


BLOCKS = [nn.Sequential]


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(2, 24, generator=generator), torch.randn(2, 1, generator=generator)
