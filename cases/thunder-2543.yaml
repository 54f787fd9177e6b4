# yaml-language-server: $schema=case.schema.json
format: 1
title: Under thunder.jit, SiLU of a very negative input has a NaN gradient
issue: https://github.com/Lightning-AI/lightning-thunder/issues/2543
stack:
  as_of: 2025-09-11
  packages: [torch==2.8.0, lightning-thunder==0.2.5]
  base: nvcr.io/nvidia/pytorch:25.08-py3
workload: thunder-2543.py
flags: {max_iters: 2}
variants:
  eager: {}
  thunder: {flags: {compile: thunder_jit}}
invariants:
  - check: finite
  - check: gradients
bug:
  violates: [{check: finite, code: nonfinite_gradient}]
  shows_at: [cpu]
  fixed_in: [lightning-thunder==0.2.6]
