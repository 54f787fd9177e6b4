"""A workload of twenty layers with a million parameters each, so that no one tensor is too large to record whole."""

import torch
from torch import Tensor, nn

WIDTH, LAYERS = 1000, 20


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        for layer in self.layers:
            values = values + layer(values).sin() / LAYERS
        return nn.functional.mse_loss(values, targets)


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(8, WIDTH, generator=generator), torch.randn(8, WIDTH, generator=generator)
