title: A batch that no card holds
stack: "2026-07"
gpu_memory: 81559 MiB
model: stablecode-completion-alpha-3b
flags: {max_iters: 2, micro_batch_size: 4, distributed_mode: fsdp2}
variants:
  eager: {}
invariants:
  - {check: peak_memory, max: 80 GB}
bug: {error: CUDA out of memory}
