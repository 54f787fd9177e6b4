# For comparison with Thunder's benchmark_litgpt.py, given the same flags. On one GPU this is scale full.
title: One rank, with real collectives and real times
stack: "2026-07"
model: stablecode-completion-alpha-3b
flags: {max_iters: 12, warmup_iters: 2, n_layers: 4, block_size: 8192}
variants:
  eager: {}
  thunder: {flags: {compile: thunder_dynamo}}
invariants:
  - {check: peak_memory, max_ratio: 1.10}
  - {check: step_time, max_ratio: 1.10}
  - memory_growth
