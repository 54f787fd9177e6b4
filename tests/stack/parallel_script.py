"""An ordinary CUDA script that trains one model under several wrappers, and prints the losses of each."""

import contextlib
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cuda", (ranks,))


def build(device="cuda"):
    torch.manual_seed(0)  # The weights and the data are drawn on the CPU, which draws alike on every machine.
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).to(device)


def train(model, splits_batch=False, dtype=None, fused=None, device="cuda"):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused, foreach=None if fused else False)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(4):
        inputs, labels = torch.randn(8, 16, generator=generator), torch.randint(4, (8,), generator=generator)
        if splits_batch:
            inputs, labels = inputs.chunk(ranks)[rank], labels.chunk(ranks)[rank]
        with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if splits_batch:
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    return losses


sharded = build()
fully_shard(sharded, mesh=mesh)
results = {
    "cpu": train(build("cpu"), device="cpu"),
    "fused": train(build(), fused=True),
    "ddp": train(nn.parallel.DistributedDataParallel(build()), splits_batch=True),
    "fsdp1": train(FullyShardedDataParallel(build()), splits_batch=True),
    "fsdp2": train(sharded, splits_batch=True),
    "tensor parallel": train(parallelize_module(build(), mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})),
    "bfloat16": train(build(), dtype=torch.bfloat16),
    "float16": train(build(), dtype=torch.float16, fused=True),
}
if rank == 0:
    for name, losses in results.items():
        print(json.dumps({name: losses}))
dist.destroy_process_group()
