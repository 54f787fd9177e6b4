"""Trains a small transformer with Lightning Fabric, under the strategy that the command line names."""

import argparse

import lightning
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--strategy", default="auto")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--fault", action="store_true", help="one weight misses its update at step 3")
options = parser.parse_args()

fabric = lightning.Fabric(accelerator="cuda", devices=options.devices, strategy=options.strategy)
fabric.launch()
fabric.seed_everything(0)
layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
network = nn.Sequential(nn.Embedding(100, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 100))
model = fabric.setup_module(network)
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-3))
dataset = torch.randint(100, (40, 17))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(dataset, batch_size=8 // options.devices))
for step, tokens in enumerate(loader, 1):
    logits = model(tokens[:, :-1])
    fabric.backward(nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))
    if options.fault and step == 3:
        network[2].weight.grad = None
    optimizer.step()
    optimizer.zero_grad()
