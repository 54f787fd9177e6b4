# yaml-language-server: $schema=case.schema.json
format: 1
title: FSDP2 with fused AdamW leaks Python objects at every step
issue: https://github.com/pytorch/pytorch/issues/181761
stack:
  as_of: 2026-04-28
  packages: [torch==2.11.0]
  base: nvcr.io/nvidia/pytorch:25.12-py3
nodes: 1
gpus_per_node: 2
workload: pytorch-181761.py
optimizer: {name: adamw, implementation: fused}
flags: {max_iters: 5}
variants:
  ddp: {flags: {distributed_mode: ddp}}
  fsdp2: {flags: {distributed_mode: fsdp2}}
invariants:
  - check: memory_growth
bug:
  violates: [{check: memory_growth, code: python_objects}]
  shows_at: [cpu]
  fixed_in: [torch==2.13.0]
