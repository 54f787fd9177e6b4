"""A router that sends each token to one of four experts, so that rounding can change where a token goes."""

import torch
from torch import Tensor, nn


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(32, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(4))

    def forward(self, values: Tensor) -> Tensor:
        weight, chosen = self.router(values).softmax(-1).topk(1)
        outputs = (expert(values) * (chosen == number) for number, expert in enumerate(self.experts))
        return values + weight * sum(outputs)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), Mixture(), Mixture())

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(values).float(), targets.float())


BLOCKS = [Mixture]


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(16, 32, generator=generator), torch.randn(16, 32, generator=generator)
