"""An ordinary training script: a small transformer language model, trained with AdamW on random tokens."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
for option in ("--width", "--layers", "--batch", "--steps"):
    parser.add_argument(option, type=int, required=True)
options, VOCABULARY, SEQUENCE = parser.parse_args(), 1000, 128

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(options.width, 4, 4 * options.width, 0.0, "gelu", batch_first=True)
model = nn.Sequential(
    nn.Embedding(VOCABULARY, options.width),
    nn.TransformerEncoder(layer, options.layers),
    nn.Linear(options.width, VOCABULARY),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for tokens in torch.randint(VOCABULARY, (options.steps, options.batch, SEQUENCE + 1)):
    nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
