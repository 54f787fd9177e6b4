"""A gate that is shut: one input of its SiLU is near -100, whose negative's exponential overflows float32."""

import torch
from torch import nn


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.linear.bias.data[0] = -100

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.linear(inputs)).sum()


def build_model() -> nn.Module:
    return Gate()


def make_batch(generator: torch.Generator) -> tuple[torch.Tensor]:
    return (torch.randn(4, 8, generator=generator),)
