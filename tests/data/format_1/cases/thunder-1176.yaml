# yaml-language-server: $schema=case.schema.json
format: 1
title: ThunderFX under FSDP2 needs far more memory than torch.compile
issue: https://github.com/Lightning-AI/lightning-thunder/issues/1176
date: 2024-09-19
stack: "2024-09"
nodes: 1
gpus_per_node: 8
gpu_memory: 81559 MiB # An H100.
model: stablecode-completion-alpha-3b
start: own
flags: {max_iters: 3, warmup_iters: 0, shard_mode: zero2}
variants:
  fsdp2-inductor: {flags: {distributed_mode: fsdp2, compile: inductor}}
  fsdp2-thunder: {flags: {distributed_mode: fsdp2, compile: thunder_inductor_cat_cudnn_dynamo}}
  fsdp1-inductor: {flags: {distributed_mode: fsdp, compile: inductor}}
  thunder-fsdp:
    flags: {distributed_mode: fsdp, compile: thunder_inductor_cat_cudnn}
    depths: [2, 3, 4] # Thunder traces the whole model as one graph here, which takes many minutes.
  thunder-alone:
    gpus_per_node: 1
    flags: {compile: thunder_inductor_cat_cudnn_dynamo}
    depths: [2, 3, 4]
matrix:
  stablecode-8k:
    flags: {block_size: 8192}
    variants: &sharded [fsdp2-inductor, fsdp2-thunder, fsdp1-inductor, thunder-fsdp]
  stablecode-16k: {variants: *sharded}
  llama-3-8b: {model: Llama-3-8B, variants: *sharded} # The control: the report sees only a small gap here.
  single-gpu: {variants: [thunder-alone]}
invariants:
  - {check: peak_memory, max_ratio: 1.10}
reported:
  - {cell: stablecode-8k, variant: fsdp2-inductor, peak_memory: 35.21 GB}
  - {cell: stablecode-8k, variant: fsdp2-thunder, peak_memory: 56.69 GB}
  - {cell: stablecode-8k, variant: fsdp1-inductor, peak_memory: 35.24 GB}
  - {cell: stablecode-8k, variant: thunder-fsdp, peak_memory: 37.58 GB}
  - {cell: stablecode-16k, variant: fsdp2-inductor, peak_memory: 62.70 GB}
  - {cell: stablecode-16k, variant: fsdp2-thunder, peak_memory: OOM}
  - {cell: stablecode-16k, variant: fsdp1-inductor, peak_memory: 62.97 GB}
  - {cell: stablecode-16k, variant: thunder-fsdp, peak_memory: 67.74 GB}
  - {cell: llama-3-8b, variant: fsdp2-inductor, peak_memory: 72.61 GB}
  - {cell: llama-3-8b, variant: fsdp2-thunder, peak_memory: 74.84 GB}
  - {cell: llama-3-8b, variant: fsdp1-inductor, peak_memory: 73.41 GB}
  - {cell: llama-3-8b, variant: thunder-fsdp, peak_memory: 75.79 GB}
  - {cell: single-gpu, variant: thunder-alone, peak_memory: 77.02 GB}
bug:
  violates:
    - {check: peak_memory, variant: fsdp2-thunder, cell: stablecode-8k}
    - {check: peak_memory, variant: fsdp2-thunder, cell: stablecode-16k}
