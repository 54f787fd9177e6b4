title: Eager mode, Inductor and ThunderFX train pythia-160m alike, at full size
stack: "2026-07"
model: pythia-160m
variants:
  eager: {}
  inductor: {flags: {compile: inductor}}
  thunderfx: {flags: {compile: thunder_dynamo}}
invariants: [loss, gradients, weights]
