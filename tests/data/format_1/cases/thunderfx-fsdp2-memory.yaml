# yaml-language-server: $schema=case.schema.json
# A guard: the ratio that thunder-1176 reports as broken must hold on the newest stack.
format: 1
title: ThunderFX under FSDP2 needs no more memory than torch.compile
stack: "2026-07"
nodes: 1
gpus_per_node: 8
model: stablecode-completion-alpha-3b
flags: {max_iters: 3, block_size: 8192, distributed_mode: fsdp2, shard_mode: zero2}
variants:
  inductor: {flags: {compile: inductor}}
  thunder: {flags: {compile: thunder_inductor_cat_cudnn_dynamo}}
invariants:
  - {check: peak_memory, max_ratio: 1.10}
