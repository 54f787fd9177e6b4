# With LitGPT 0.4.11, Thunder gives other values with nvFuser than without it.
title: Thunder's values on one GPU, with and without nvFuser
stack: "2026-07"
pins: [litgpt==0.4.11]
model: Llama-3-8B
config: {n_embd: 1024, n_head: 8, n_query_groups: 2, intermediate_size: 3584, padded_vocab_size: 8016}
flags: {max_iters: 10, n_layers: 1, block_size: 2048}
variants:
  eager: {}
  nvfuser: {flags: {compile: thunder_jit, dump_thunder_traces: true}, executors: [sdpa, nvfuser, torch]}
  unfused: {flags: {compile: thunder_jit}, executors: [sdpa, torch]}
matrix:
  grouped: {}
  ungrouped: {config: {n_query_groups: 8}, variants: [eager, nvfuser]}
invariants: [loss, gradients, weights]
