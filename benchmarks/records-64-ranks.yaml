title: The records of 64 ranks, with as many tensors as Llama-3-8B has
stack: "2024-09"
nodes: 8
gpus_per_node: 8
model: Llama-3-8B
cpu_config: {n_layer: 32}
start: own
flags: {max_iters: 10, warmup_iters: 2, distributed_mode: fsdp, bucketing_mode: size, fsdp_bucket_params: 1e9}
variants:
  sharded: {}
  replicated: {flags: {distributed_mode: ddp}}
invariants: [weight_shapes, weights, gradients, loss]
bug: {violates: [weights]}  # The two wrappers start differently, so each variant also trains as a control.
