# yaml-language-server: $schema=case.schema.json
format: 1
title: The loss changes after resuming if the ranks do not divide the vocabulary
issue: https://github.com/pytorch/torchtitan/issues/1136
stack:
  as_of: 2025-04-23
  packages: [torch==2.6.0, transformers==4.51.3]
  base: nvcr.io/nvidia/pytorch:25.01-py3
nodes: 1
gpus_per_node: 4
hf_model: debug-model.json
texts:
  debug-model.json: |
    {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6,
     "num_attention_heads": 16, "vocab_size": 2001, "max_position_embeddings": 2048}
dtype: float32
flags: {distributed_mode: fsdp2, max_iters: 4}
variants:
  divisible: {config: {vocab_size: 2000}}
  indivisible: {}
invariants:
  - {check: resume, reuse_state_dict: true} # torchtitan took the model's state dict once, before training.
bug:
  violates: [{check: resume, variant: indivisible, code: lost_weight}]
  shows_at: [cpu]
  fixed_in: [torch==2.10.0]
