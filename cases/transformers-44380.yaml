# yaml-language-server: $schema=case.schema.json
format: 1
title: GPT-2 ignores its options for scaling attention unless the attention is eager
issue: https://github.com/huggingface/transformers/issues/44380
stack:
  as_of: 2026-03-02
  packages: [torch==2.10.0, transformers==5.2.0]
  base: nvcr.io/nvidia/pytorch:25.12-py3
nodes: 1
gpus_per_node: 1
hf_model: gpt2.json
texts:
  gpt2.json: |
    {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257,
     "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": true}
dtype: float32
flags: {max_iters: 3}
variants:
  eager: {config: {attn_implementation: eager}}
  sdpa: {config: {attn_implementation: sdpa}}
invariants: [gradients, weights]
bug:
  violates: [gradients]
  shows_at: [cpu]
  fixed_in: [transformers==5.4.0]
