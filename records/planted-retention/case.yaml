# Run with tests/plant on PYTHONPATH. Each variant after the first holds 2 GB more, of a known kind.
title: A planted 2 GB is attributed to its kind
stack: "2026-07"
model: stablecode-completion-alpha-3b
flags: {max_iters: 3, n_layers: 8, block_size: 4096, distributed_mode: fsdp2}
variants:
  healthy: {}
  saved: {env: {PLANT: save_two_gigabytes}}
  optimizer-state: {env: {PLANT: grow_the_optimizer_state}}
matrix:
  eager: {}
  inductor: {flags: {compile: inductor}, variants: [healthy, optimizer-state]}
invariants:
  - {check: peak_memory, max_ratio: 1.10}
bug: {violates: [peak_memory]}
