# Run the cells side by side, each with --cell. Every variant trains the same thing, so a violation is a false alarm.
title: Healthy variants of published architectures on one GPU
stack: {as_of: 2026-07-04, packages: [torch==2.10.0, torchvision==0.25.0, transformers==5.13.0, timm==1.0.27]}
workload: ../faults/workloads/published.py
gpus_per_node: 2
flags: {max_iters: 6, global_batch_size: 4}
variants:
  one-rank: {}
  ddp: {flags: {distributed_mode: ddp}}
  fsdp1: {flags: {distributed_mode: fsdp}}
  fsdp2: {flags: {distributed_mode: fsdp2, checkpoint_activations: true}}
  other-kernels: {env: {OTHER_KERNELS: 1}}
  inductor: {flags: {compile: inductor}}
matrix:
  bert: {env: {ARCHITECTURE: bert}, dtype: bfloat16, variants: &wrapped [one-rank, ddp, fsdp1, fsdp2]}
  gpt2: {env: {ARCHITECTURE: gpt2}, dtype: float32, variants: *wrapped}
  t5: {env: {ARCHITECTURE: t5}, dtype: bfloat16, variants: *wrapped}
  mobilenet: {env: {ARCHITECTURE: mobilenet}, dtype: float32, variants: *wrapped}
  mixtral: {env: {ARCHITECTURE: mixtral}, dtype: bfloat16, variants: [one-rank, ddp, fsdp1, other-kernels]}
  vit: {env: {ARCHITECTURE: vit}, dtype: bfloat16, variants: [one-rank, fsdp2, other-kernels, inductor]}
  resnet: {env: {ARCHITECTURE: resnet}, dtype: float32, variants: [one-rank, ddp, fsdp1, inductor]}
invariants: [loss, gradients, weights, finite]
