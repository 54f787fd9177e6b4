"""BatchNorm after a bias, dropout, added noise, a max pool, and an embedding whose rows are rarely hit."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(2000, 16)
        self.stage = nn.Sequential(nn.Conv1d(16, 24, 3), nn.BatchNorm1d(24), nn.Dropout(0.2), nn.MaxPool1d(2))
        self.head = nn.Linear(24 * 3, 5)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        values = self.table(tokens).transpose(1, 2)
        hidden = self.stage(values + 0.1 * torch.randn_like(values))
        return nn.functional.cross_entropy(self.head(hidden.flatten(1)), labels)


BLOCKS = [nn.Sequential]


def build_model() -> nn.Module:
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randint(2000, (6, 8), generator=generator), torch.randint(5, (6,), generator=generator)
