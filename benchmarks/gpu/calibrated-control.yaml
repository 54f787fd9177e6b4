# This is thunder-866 without nvFuser and cuDNN. See grouped-queries.yaml and three-compilers.yaml for why.
title: From one shared start, Thunder's FSDP agrees with PyTorch's within calibrated limits
date: 2024-07-24
stack: "2026-07"
gpus_per_node: 8
model: Llama-3-8B
start: own
flags: {max_iters: 10, warmup_iters: 2, distributed_mode: fsdp, shard_mode: zero3, bucketing_mode: block}
variants:
  eager: {}
  thunder: {flags: {compile: thunder}, executors: [sdpa, torch]}
invariants: [local_shapes, weight_shapes, weights, gradients, loss]
bug: {violates: [local_shapes, weights, loss]}
