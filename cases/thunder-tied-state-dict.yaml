# yaml-language-server: $schema=case.schema.json
format: 1
title: The state of a jitted model lacks the second name of a tied weight
stack: "2026-07"
model: pythia-14m
config: {tie_embeddings: true}
flags: {max_iters: 2}
variants:
  eager: {}
  thunder: {flags: {compile: thunder_jit}}
invariants:
  - check: reload
bug:
  violates: [{check: reload, code: missing_keys, tensor: transformer.wte.weight}]
  shows_at: [cpu]
