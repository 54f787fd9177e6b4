# Three trainers, each compared across two layouts, and each with a fault that begins at step 3.
title: Unmodified trainers hold across layouts, and their planted faults are located
stack: {as_of: 2026-07-04, packages: [torch==2.10.0, transformers==5.13.0, accelerate, lightning]}
variants:
  trainer: {script: hf_trainer.py}
  trainer-ddp: {gpus_per_node: 2, script: {file: hf_trainer.py, args: [--batch, "2", --accumulate, "2"]}}
  trainer-fault: {gpus_per_node: 2, script: {file: hf_trainer.py, args: [--batch, "4", --fault]}}
  accelerate: {script: hf_accelerate.py}
  accelerate-ddp: {gpus_per_node: 2, script: {file: hf_accelerate.py, args: [--batch, "2", --accumulate, "2"]}}
  accelerate-fault: {gpus_per_node: 2, script: {file: hf_accelerate.py, args: [--batch, "4", --fault]}}
  fabric: {script: lightning_fabric_loop.py}
  fabric-fsdp: {gpus_per_node: 2, script: {file: lightning_fabric_loop.py, args: [--devices, "2", --strategy, fsdp]}}
  fabric-fault:
    gpus_per_node: 2
    script: {file: lightning_fabric_loop.py, args: [--devices, "2", --strategy, ddp, --fault]}
matrix:
  trainer: {variants: [trainer, trainer-ddp, trainer-fault]}
  accelerate: {variants: [accelerate, accelerate-ddp, accelerate-fault]}
  fabric: {variants: [fabric, fabric-fsdp, fabric-fault]}
invariants: [loss, gradients, weights, weight_shapes, finite, replicas]
bug:
  violates:
    - {check: gradients, cell: trainer, variant: trainer-fault, tensor: model.layers.1.mlp.up_proj.weight}
    - {check: gradients, cell: accelerate, variant: accelerate-fault, tensor: 0.weight}
    - {check: gradients, cell: fabric, variant: fabric-fault, tensor: 2.weight}
