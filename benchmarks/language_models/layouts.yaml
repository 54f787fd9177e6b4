# The configs beside this file have the sizes of published models, so that the case needs no hub.
title: Five transformers models train under DDP and FSDP2 as they do on one rank, and Llama under tensor parallelism
stack: "2026-07"
gpus_per_node: 2
dtype: float32
flags: {max_iters: 3, global_batch_size: 4}
variants:
  one: {}
  ddp: {flags: {distributed_mode: ddp}}
  fsdp2: {flags: {distributed_mode: fsdp2}}
  tp: {flags: {tp_size: 2}}
  mesh: {gpus_per_node: 4, flags: {distributed_mode: fsdp2, tp_size: 2, sequence_parallel: true}}
matrix:
  llama: {hf_model: llama.json}
  qwen2: {hf_model: qwen2.json, variants: [one, ddp, fsdp2]}
  gpt2: {hf_model: gpt2.json, variants: [one, ddp, fsdp2]}
  bert: {hf_model: bert.json, variants: [one, ddp, fsdp2]}
  t5: {hf_model: t5.json, variants: [one, ddp, fsdp2]}
invariants: [loss, gradients, weights, weight_shapes, finite, replicas]
