title: torchtitan's debug model holds across layouts, and its planted fault is located
stack: {as_of: 2026-02-01, packages: [torch==2.10.0, torchtitan==0.2.1]}
gpu: H100
variants:
  one-rank: {script: {file: titan_debug_model.py, args: [--training.local-batch-size, "4"]}}
  fsdp2-tp:
    gpus_per_node: 4
    script:
      file: titan_debug_model.py
      args: [--training.local-batch-size, "1", --parallelism.tensor-parallel-degree, "2"]
  fault:
    gpus_per_node: 2
    script: {file: titan_debug_model.py, args: [--training.local-batch-size, "2", --fault]}
invariants: [loss, gradients, weights, weight_shapes, finite, replicas]
bug:
  violates: [{check: weights, variant: fault, tensor: layers.4.feed_forward.w2.weight}]
