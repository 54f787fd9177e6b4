"""A key's bias, whose gradient is all rounding error; a gain of one element; and a loss near 0."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(48, 48) for _ in range(3))
        self.norm = nn.LayerNorm(48)

    def forward(self, values: Tensor) -> Tensor:
        scores = self.query(values) @ self.key(values).transpose(1, 2) / 48**0.5
        return self.norm(values + scores.softmax(-1) @ self.value(values))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(Attention(), Attention())
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return (self.layers(values) * self.gain * targets).float().mean()


BLOCKS = [Attention]


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(2, 9, 48, generator=generator), torch.randn(2, 9, 48, generator=generator)
