title: Three depths give the figure of the full depth
stack: "2026-07"
model: stablecode-completion-alpha-3b
flags: {max_iters: 3, block_size: 4096, distributed_mode: fsdp2}
variants:
  full-depth: {}
  three-depths: {depths: [2, 3, 4]}
invariants:
  - {check: peak_memory, max_ratio: 1.05}
