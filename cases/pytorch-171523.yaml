# yaml-language-server: $schema=case.schema.json
format: 1
title: Tensor parallelism makes frozen weights trainable
issue: https://github.com/pytorch/pytorch/issues/171523
stack:
  as_of: 2026-01-21
  packages: [torch==2.10.0]
  base: nvcr.io/nvidia/pytorch:25.12-py3
nodes: 1
gpus_per_node: 2
workload: pytorch-171523.py
flags: {max_iters: 3}
variants:
  whole: {}
  tensor-parallel: {flags: {tp_size: 2}}
invariants: [gradients, weights]
bug:
  violates: [{check: gradients, code: unexpected_gradient, tensor: frozen.weight}]
  shows_at: [cpu]
  fixed_in: [torch==2.11.0]
