# yaml-language-server: $schema=case.schema.json
format: 1
title: Weights and losses differ between eager FSDP and Thunder FSDP
issue: https://github.com/Lightning-AI/lightning-thunder/issues/866
date: 2024-07-24
stack: "2024-07"
nodes: 1
gpus_per_node: 8
model: Llama-3-8B
start: own
flags: {max_iters: 10, warmup_iters: 2, distributed_mode: fsdp, shard_mode: zero3, bucketing_mode: block}
variants:
  eager: {}
  thunder: {flags: {compile: thunder}}
invariants:
  - check: local_shapes
  - check: weight_shapes
  - check: weights
  - check: loss
bug:
  violates: [local_shapes, weights, loss]
  shows_at: [cpu, one-gpu]
