title: All eight billion weights are compared, in records of a few megabytes
stack: "2024-09"
model: Llama-3-8B
flags: {max_iters: 10, warmup_iters: 2, block_size: 1024}
variants:
  eager: {}
  checkpointed: {flags: {checkpoint_activations: true}}
invariants: [weight_shapes, weights, gradients, loss]
