# yaml-language-server: $schema=case.schema.json
format: 1
title: Thunder's FSDP crashes on a vocabulary that the ranks do not divide
issue: https://github.com/Lightning-AI/lightning-thunder/issues/1092
date: 2024-09-01
stack:
  as_of: 2024-09-01
  python: ">=3.10,<3.12"  # From Python 3.12 on, a slice can be hashed.
  packages: [torch==2.4.0, lightning-thunder==0.2.0.dev20240901, litgpt==0.4.5]
  base: nvcr.io/nvidia/pytorch:24.08-py3
nodes: 1
gpus_per_node: 8
model: Nous-Hermes-13b  # Its vocabulary is 32,001.
flags: {max_iters: 2, distributed_mode: fsdp, shard_mode: zero3}
variants:
  thunder: {flags: {compile: thunder}}
invariants:
  - check: weight_shapes
bug:
  error: "unhashable type: 'slice'"
  shows_at: [cpu]
  fixed_in: [lightning-thunder==0.2.0.dev20240908]
