# yaml-language-server: $schema=case.schema.json
format: 1
title: FSDP2 over gloo sums gradients where it should average them
issue: https://github.com/pytorch/pytorch/issues/162338
stack:
  as_of: 2025-09-11
  packages: [torch==2.8.0]
  base: nvcr.io/nvidia/pytorch:25.08-py3
nodes: 1
gpus_per_node: 2
workload: pytorch-162338.py
flags: {max_iters: 3}
variants:
  ddp: {flags: {distributed_mode: ddp}}
  fsdp2: {flags: {distributed_mode: fsdp2}}
invariants:
  - check: gradients
  - check: loss
bug:
  violates: [{check: gradients, code: scaled_by_rank_count}]
  only_at: [cpu]  # NCCL averages.
  fixed_in: [torch==2.9.1]
