# On the versions in docs/tolerances.md, Inductor agrees with eager mode and ThunderFX does not.
title: Eager mode, Inductor and ThunderFX should train pythia-160m alike, at full size
stack: "2026-07"
model: pythia-160m
variants:
  eager: {}
  inductor: {flags: {compile: inductor}}
  thunderfx: {flags: {compile: thunder_dynamo}}
invariants: [loss, gradients, weights]
