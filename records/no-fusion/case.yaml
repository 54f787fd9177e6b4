title: Without its fusion executors, Thunder needs more memory than torch.compile
stack: "2026-07"
model: stablecode-completion-alpha-3b
flags: {max_iters: 3, n_layers: 8, block_size: 4096, distributed_mode: fsdp2}
variants:
  inductor: {flags: {compile: inductor}}
  unfused: {flags: {compile: thunder_dynamo}, executors: [sdpa, torch]}
invariants:
  - {check: peak_memory, max_ratio: 1.10}
bug: {violates: [peak_memory]}
