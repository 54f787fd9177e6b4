"""Convolutions, and biases that a norm cancels."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [nn.Sequential(nn.Conv2d(width, 8, 3), nn.GroupNorm(8, 8), nn.GELU()) for width in (3, 8)]
        self.stages, self.head = nn.ModuleList(stages), nn.Linear(8 * 16, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        for stage in self.stages:
            images = stage(images)
        return nn.functional.cross_entropy(self.head(images.flatten(1)), labels)


BLOCKS = [nn.Sequential]


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(4, 3, 8, 8, generator=generator), torch.randint(10, (4,), generator=generator)
