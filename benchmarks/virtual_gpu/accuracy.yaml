# Each cell is measured once on a real GPU and once on a virtual one. The ceiling on peak_memory is never reached: it
# is there because a run measures memory only if an invariant needs it.
title: The virtual GPU against a real one
stack: "2026-07"
flags: {max_iters: 3}
variants: {measured: {}}
invariants:
  - {check: peak_memory, max: 1000 GB}
matrix:
  one-rank-eager: {model: tiny-llama-1.1b, gpus_per_node: 1}
  one-rank-inductor: {model: pythia-410m, gpus_per_node: 1, flags: {compile: inductor, n_layers: 8}}
  one-rank-thunderfx: {model: tiny-llama-1.1b, gpus_per_node: 1, flags: {compile: thunder_dynamo, n_layers: 4}}
  ddp-eager: {model: pythia-410m, flags: {distributed_mode: ddp}}
  ddp-inductor: {model: tiny-llama-1.1b, flags: {distributed_mode: ddp, compile: inductor, n_layers: 6}}
  ddp-accumulating:
    model: Qwen2.5-0.5B
    flags: {distributed_mode: ddp, block_size: 2048, global_batch_size: 16, skip_data_sync: true}
  fsdp1-eager: {model: pythia-1.4b, flags: {distributed_mode: fsdp}}
  fsdp1-zero3-inductor: {model: phi-2, flags: {distributed_mode: fsdp, shard_mode: zero3, compile: inductor}}
  fsdp2-eager: {model: Gemma-2-2b, flags: {distributed_mode: fsdp2, block_size: 1024}}
  fsdp2-hybrid-float32:
    model: pythia-410m
    dtype: float32
    flags: {distributed_mode: fsdp2, shard_mode: hybrid_zero3, sharding_size: 4}
  fsdp2-inductor: {model: Llama-3.2-1B, flags: {distributed_mode: fsdp2, compile: inductor, block_size: 4096}}
  fsdp2-thunderfx:
    model: stablecode-completion-alpha-3b
    flags: {distributed_mode: fsdp2, compile: thunder_inductor_cat_cudnn_dynamo, block_size: 2048}
  fsdp2-checkpointing:
    model: Llama-3-8B
    flags: {distributed_mode: fsdp2, shard_mode: zero3, checkpoint_activations: true, block_size: 2048}
  fsdp2-checkpointing-inductor:
    model: tiny-llama-1.1b
    flags: {distributed_mode: fsdp2, compile: inductor, checkpoint_activations: true, micro_batch_size: 4}
  thunder-fsdp: {model: tiny-llama-1.1b, flags: {distributed_mode: fsdp, compile: thunder_jit, n_layers: 6}}
  thunder-fsdp-zero3:
    model: pythia-1.4b
    flags: {distributed_mode: fsdp, shard_mode: zero3, bucketing_mode: block, compile: thunder_jit_cudnn, n_layers: 6}
  thunder-ddp: {model: pythia-410m, flags: {distributed_mode: ddp, compile: thunder_jit, n_layers: 6}}
  convolutions-autocast: {workload: residual_network.py, gpus_per_node: 1}
  convolutions-autocast-ddp-inductor: {workload: residual_network.py, flags: {distributed_mode: ddp, compile: inductor}}
  transformers-fsdp2:
    hf_model: ../language_models/qwen2.json
    flags: {distributed_mode: fsdp2, block_size: 2048}
  transformers-tensor-parallel:
    hf_model: ../language_models/llama.json
    flags: {distributed_mode: fsdp2, tp_size: 2, block_size: 2048}
