"""Trains a small convolutional network with Accelerate, which shards the batches and accumulates the gradients."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fault", action="store_true", help="from step 3 on, one gradient is 5%% too large")
options = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=options.accumulate, cpu=not torch.cuda.is_available())
set_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 10))
dataset = torch.utils.data.TensorDataset(torch.randn(40, 3, 12, 12), torch.randint(10, (40,)))
loader = torch.utils.data.DataLoader(dataset, batch_size=options.batch)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
step = 1
if options.fault:
    model[0].weight.register_hook(lambda gradient: gradient * (1.05 if step >= 3 else 1))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for images, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
        optimizer.zero_grad()
    step += accelerator.sync_gradients
accelerator.end_training()
