"""Lists each kind of fault, with the place where it must be found. tests/plant/model_faults.py has their code."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STACK = "2026-07"
_PUBLISHED_STACK = {
    "as_of": "2026-07-04",
    "packages": ["torch==2.10.0", "torchvision==0.25.0", "transformers==5.13.0", "timm==1.0.27"],
}
ARCHITECTURES = ["litgpt", "bert", "gpt2", "vit"]
"""The models in which the faults are planted. The places in `KINDS` are those in the first."""
_PLANTER = Path(__file__).resolve().parents[2] / "tests" / "plant"
_HEAD, _EMBEDDING, _H = "lm_head.weight", "transformer.wte", "transformer.h"


@dataclass(frozen=True)
class Fault:
    """A fault, the wrapper to plant it under, and the kind, step and tensor of the cause that the verdict must give."""

    name: str
    wrapper: str
    cause: str
    step: int
    tensor: str | None
    flags: dict[str, Any] = field(default_factory=dict)
    tied: bool = False

    def variant(self, size: float = 0.01, architecture: str = "litgpt") -> dict[str, Any]:
        """Return a variant that has this fault. `size` matters only to the faults in `SWEPT`."""
        env = {"PYTHONPATH": str(_PLANTER), "PLANT": self.name, "PLANT_SIZE": str(size)}
        flags = {"distributed_mode": self.wrapper, **self.flags}
        if architecture != "litgpt":  # The stack of the published architectures has no Thunder.
            flags.pop("compile", None)
        return {"flags": flags, "env": env}


KINDS = {
    kind.name: kind
    for kind in (
        Fault("missing_reduction", "ddp", "gradients", 1, _HEAD),
        Fault("doubled_reduction", "ddp", "gradients", 1, _HEAD),
        Fault("averaged_twice", "fsdp2", "gradients", 1, _HEAD),
        Fault("dropped_rank", "ddp", "gradients", 2, _HEAD),
        Fault("coarse_reduction", "ddp", "gradients", 1, _HEAD),
        Fault("lost_accumulation", "none", "gradients", 1, _HEAD),
        Fault("kept_gradients", "fsdp", "gradients", 3, _HEAD),
        Fault("broken_tie", "none", "gradients", 1, _HEAD, tied=True),
        Fault("frozen_parameter", "fsdp2", "gradients", 1, f"{_H}.1.norm_2.weight"),
        Fault("gradient_error", "none", "gradients", 1, f"{_H}.0.attn.proj.weight", {"compile": "thunder_jit"}),
        Fault("wrong_derivative", "fsdp", "gradients", 1, f"{_H}.1.mlp.fc_1.weight"),
        Fault(
            "wrong_recomputation", "ddp", "gradients", 1, f"{_H}.1.mlp.proj.weight", {"checkpoint_activations": True}
        ),
        Fault("layer_error", "fsdp", "forward", 1, f"{_H}.1.mlp.proj"),
        Fault("precision_downgrade", "fsdp2", "forward", 1, f"{_H}.0.mlp.fc_2"),
        Fault("leaked_padding", "fsdp", "forward", 1, "lm_head"),
        Fault("nan_on_one_rank", "fsdp", "forward", 3, f"{_H}.1.attn.proj"),
        Fault("stale_weights", "none", "forward", 3, _EMBEDDING),
        Fault("misordered_gather", "fsdp2", "forward", 3, _EMBEDDING),
        Fault("missing_causal_mask", "fsdp2", "forward", 1, f"{_H}.0.attn.proj"),
        Fault("wrong_epsilon", "ddp", "forward", 1, f"{_H}.1.norm_1"),
        Fault("shifted_positions", "ddp", "forward", 2, f"{_H}.0.attn.proj"),
        Fault("swapped_shards", "fsdp2", "update", 2, f"{_H}.1.mlp.proj.weight"),
        Fault("skipped_update", "fsdp", "update", 2, f"{_EMBEDDING}.weight"),
        Fault("drifting_replica", "ddp", "update", 2, f"{_EMBEDDING}.weight"),
        Fault("lost_optimizer_state", "fsdp2", "update", 3, f"{_EMBEDDING}.weight"),
        Fault("learning_rate_error", "fsdp", "update", 1, f"{_EMBEDDING}.weight"),
        Fault("corrupt_weight", "ddp", "update", 2, f"{_H}.0.mlp.fc_1.weight"),
        Fault("repeated_data", "ddp", "data", 1, None),
        Fault("wrong_start", "fsdp2", "initial_weights", 0, f"{_H}.0.attn.proj.weight"),
    )
}

SWEEPS = {
    "float32": [3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
    "bfloat16": [0.01, 0.02, 0.05, 0.1, 0.2, 0.5],
}
SWEPT = ("gradient_error", "layer_error", "learning_rate_error")


def published(architecture: str) -> dict[str, Any]:
    """Return the keys of a case that make it train an architecture of `workloads/published.py`."""
    workload = Path(__file__).resolve().parent / "workloads" / "published.py"
    return {"stack": _PUBLISHED_STACK, "workload": str(workload), "env": {"ARCHITECTURE": architecture}}


def kinds_for(architecture: str) -> list[str]:
    """Return the names of the faults that apply to an architecture. ViT has no tied weights whose tie could break."""
    return [name for name, fault in KINDS.items() if not (fault.tied and architecture == "vit")]


def case_of(
    variants: dict[str, Any], dtype: str, seed: int, tied: bool = False, architecture: str = "litgpt"
) -> dict[str, Any]:
    """Return a case that compares the variants with a healthy one, on three ranks so that some shards are padded."""
    litgpt = {"stack": STACK, "model": "Llama-3-8B", "config": {"tie_embeddings": tied, "padded_vocab_size": 32002}}
    return {
        "title": "A planted fault",
        **(litgpt if architecture == "litgpt" else published(architecture)),
        "dtype": dtype,
        "gpus_per_node": 3,
        "flags": {"max_iters": 4, "global_batch_size": 6, "seed": seed},
        "variants": {"healthy": {"flags": {"distributed_mode": "ddp"}}, **variants},
        "invariants": ["loss", "gradients", "weights", "finite"],
    }
