# yaml-language-server: $schema=case.schema.json
format: 1
title: With gradient accumulation, the Trainer's loss grows for a model that takes no loss arguments
issue: https://github.com/huggingface/transformers/issues/37766
stack:
  as_of: 2025-04-24
  packages: [torch==2.6.0, transformers==4.47.1, accelerate]
  base: nvcr.io/nvidia/pytorch:25.01-py3
nodes: 1
gpus_per_node: 1
variants:
  whole: {script: {file: transformers-37766.py, args: [--batch, "8"]}}
  accumulated: {script: {file: transformers-37766.py, args: [--batch, "2", --accumulate, "4"]}}
invariants: [loss, gradients, weights]
bug:
  violates: [loss, {check: gradients, code: scaled_by_other_factor}]
  shows_at: [cpu]
  fixed_in: [transformers==4.51.3]
