"""torchrun --nproc-per-node 8 plain.py eager|thunder CONFIG

One side of thunder-866 on CPU ranks, as a maintainer would write it: no records, no control and no calibration.
"""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
from litgpt.config import Config
from litgpt.model import GPT, Block

CPU = torch.device("cpu")


def eager(model: GPT) -> torch.nn.Module:
    """Wrap the model in PyTorch's FSDP."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, use_orig_params=True)


def with_thunder(model: GPT) -> torch.nn.Module:
    """Wrap the model in Thunder's FSDP and compile it."""
    import thunder
    from thunder.distributed import FSDPBucketingStrategy, FSDPType, fsdp

    sharded = fsdp(model, device=CPU, sharding_strategy=FSDPType.ZERO3, bucketing_strategy=FSDPBucketingStrategy.BLOCK)
    return thunder.jit(sharded)


def main(variant: str, sizes: str) -> None:
    """Train one variant for ten steps, and print its losses and some weights."""
    dist.init_process_group("gloo")
    torch.manual_seed(1337)
    config = Config.from_name("Llama-3-8B", **json.loads(sizes))
    with torch.device("meta"):
        model = GPT(config).to(torch.bfloat16)
    module = {"eager": eager, "thunder": with_thunder}[variant](model)
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-4, betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(1, 11):
        tokens = torch.randint(100, (1, config.block_size + 1))
        loss = torch.nn.functional.cross_entropy(module(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item()}")
    if dist.get_rank() == 0:
        print(model.lm_head.weight[:10])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
