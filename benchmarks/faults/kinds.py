"""Each kind of fault, with where it must be found. plant/planted_faults.py has the code."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STACK = "2026-07"
_HEAD, _EMBEDDING, _H = "lm_head.weight", "transformer.wte", "transformer.h"


@dataclass(frozen=True)
class Kind:
    name: str
    wrapper: str
    cause: str
    step: int
    tensor: str | None
    flags: dict[str, Any] = field(default_factory=dict)
    tied: bool = False

    def variant(self, size: float = 0.01) -> dict[str, Any]:
        env = {
            "PYTHONPATH": str(Path(__file__).resolve().parent / "plant"),
            "FAULT": self.name,
            "FAULT_SIZE": str(size),
        }
        return {"flags": {"distributed_mode": self.wrapper, **self.flags}, "env": env}


KINDS = {
    each.name: each
    for each in (
        Kind("missing_reduction", "ddp", "gradients", 1, _HEAD),
        Kind("doubled_reduction", "ddp", "gradients", 1, _HEAD),
        Kind("averaged_twice", "fsdp2", "gradients", 1, _HEAD),
        Kind("dropped_rank", "ddp", "gradients", 2, _HEAD),
        Kind("coarse_reduction", "ddp", "gradients", 1, _HEAD),
        Kind("lost_accumulation", "none", "gradients", 1, _HEAD),
        Kind("kept_gradients", "fsdp", "gradients", 3, _HEAD),
        Kind("broken_tie", "none", "gradients", 1, _HEAD, tied=True),
        Kind("frozen_parameter", "fsdp2", "gradients", 1, f"{_H}.1.norm_2.weight"),
        Kind("gradient_error", "none", "gradients", 1, f"{_H}.0.attn.proj.weight", {"compile": "thunder_jit"}),
        Kind("wrong_derivative", "fsdp", "gradients", 1, f"{_H}.1.mlp.fc_1.weight"),
        Kind("wrong_recomputation", "ddp", "gradients", 1, f"{_H}.1.mlp.proj.weight", {"checkpoint_activations": True}),
        Kind("layer_error", "fsdp", "forward", 1, f"{_H}.1.mlp.proj"),
        Kind("precision_downgrade", "fsdp2", "forward", 1, f"{_H}.0.mlp.fc_2"),
        Kind("leaked_padding", "fsdp", "forward", 1, "lm_head"),
        Kind("nan_on_one_rank", "fsdp", "forward", 3, f"{_H}.1.attn.proj"),
        Kind("stale_weights", "none", "forward", 3, _EMBEDDING),
        Kind("misordered_gather", "fsdp2", "forward", 3, _EMBEDDING),
        Kind("missing_causal_mask", "fsdp2", "forward", 1, f"{_H}.0.attn.proj"),
        Kind("wrong_epsilon", "ddp", "forward", 1, f"{_H}.1.norm_1"),
        Kind("shifted_positions", "ddp", "forward", 2, f"{_H}.0.attn.proj"),
        Kind("swapped_shards", "fsdp2", "update", 2, f"{_H}.1.mlp.proj.weight"),
        Kind("skipped_update", "fsdp", "update", 2, f"{_EMBEDDING}.weight"),
        Kind("drifting_replica", "ddp", "update", 2, f"{_EMBEDDING}.weight"),
        Kind("lost_optimizer_state", "fsdp2", "update", 3, f"{_EMBEDDING}.weight"),
        Kind("learning_rate_error", "fsdp", "update", 1, f"{_EMBEDDING}.weight"),
        Kind("corrupt_weight", "ddp", "update", 2, f"{_H}.0.mlp.fc_1.weight"),
        Kind("repeated_data", "ddp", "data", 1, None),
        Kind("wrong_start", "fsdp2", "initial_weights", 0, f"{_H}.0.attn.proj.weight"),
    )
}

SWEEPS = {
    "float32": [3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
    "bfloat16": [0.01, 0.02, 0.05, 0.1, 0.2, 0.5],
}
SWEPT = ("gradient_error", "layer_error", "learning_rate_error")


def case_of(variants: dict[str, Any], dtype: str, seed: int, tied: bool = False) -> dict[str, Any]:
    """Three ranks, so that some shards are padded, take two micro-steps each."""
    return {
        "title": "A planted fault",
        "stack": STACK,
        "model": "Llama-3-8B",
        "config": {"tie_embeddings": tied, "padded_vocab_size": 32002},
        "dtype": dtype,
        "gpus_per_node": 3,
        "flags": {"max_iters": 4, "global_batch_size": 6, "seed": seed},
        "variants": {"healthy": {"flags": {"distributed_mode": "ddp"}}, **variants},
        "invariants": ["loss", "gradients", "weights", "finite"],
    }
