# yaml-language-server: $schema=case.schema.json
format: 1
title: The state of a Thunder FSDP model does not load into a plain GPT
issue: https://github.com/Lightning-AI/lightning-thunder/issues/895
date: 2024-07-31
stack: "2024-07"
nodes: 1
gpus_per_node: 2
model: Llama-3-8B
flags: {max_iters: 2, distributed_mode: fsdp, shard_mode: zero3, bucketing_mode: block}
variants:
  eager: {}
  thunder: {flags: {compile: thunder}}
invariants:
  - check: reload
bug:
  violates: [{check: reload, code: shape_mismatch}]
  shows_at: [cpu]
