"""Generates, from a seed, cases whose variants all train the same thing, so that any violation is a false alarm."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.faults.kinds import STACK

MODELS = ["Llama-3-8B", "pythia-1b", "falcon-7b", "Gemma-2-2b", "phi-2", "Qwen3-4B", "OLMo-2-1124-7B"]
WORKLOADS = ["relu", "attention", "convolution"]
DTYPES = ["float32", "bfloat16"]
_RANKS = {4: [2, 2, 4], 6: [2, 2, 3, 3, 3, 6]}
"""The rank counts to draw from, for each global batch size."""

_WRAPPED: dict[str, dict[str, Any]] = {
    "one-rank": {},
    "ddp": {"distributed_mode": "ddp"},
    "ddp-no-sync": {"distributed_mode": "ddp", "skip_data_sync": True},
    "fsdp1": {"distributed_mode": "fsdp", "shard_mode": "zero3"},
    "fsdp1-checkpointed": {"distributed_mode": "fsdp", "checkpoint_activations": True},
    "fsdp2": {"distributed_mode": "fsdp2", "shard_mode": "zero3"},
    "fsdp2-checkpointed": {"distributed_mode": "fsdp2", "checkpoint_activations": True},
    "fsdp2-no-sync": {"distributed_mode": "fsdp2", "skip_data_sync": True},
}
_COMPILED: dict[str, dict[str, Any]] = {
    "thunder": {"compile": "thunder_jit"},
    "thunder-ddp": {"compile": "thunder_jit", "distributed_mode": "ddp"},
    "thunder-fsdp": {"compile": "thunder_jit", "distributed_mode": "fsdp"},
    "thunderfx": {"compile": "thunder_dynamo"},
    "inductor": {"compile": "inductor"},
}


def healthy_cases(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield twenty cases by name, with eight comparisons in each."""
    for name in [*WORKLOADS, *MODELS]:
        for dtype in DTYPES:
            compiled = 1 if name in MODELS else 3  # Compiling LitGPT is most of the time.
            yield f"{name}-{dtype}", healthy_case(name, dtype, seed, compiled, 8 - compiled)


def healthy_case(name: str, dtype: str, seed: int, compiled: int, wrapped: int) -> dict[str, Any]:
    """Return a case with a reference, `wrapped` more eager variants and `compiled` compiled ones."""
    generator = random.Random(f"{seed} {name} {dtype}")
    variants, batch = {}, generator.choice(list(_RANKS))
    for mode in [*generator.sample(list(_WRAPPED), wrapped + 1), *generator.sample(list(_COMPILED), compiled)]:
        variants[mode] = {
            "flags": (_WRAPPED | _COMPILED)[mode],
            "gpus_per_node": generator.choice(_RANKS[batch] if mode in _WRAPPED else [2]),
            "optimizer": {"implementation": generator.choice(["loop", "loop", "foreach", "fused"])},
        }
    flags = {
        "max_iters": generator.choice([1, 2, 3, 5, 10, 30]),
        "global_batch_size": batch,
        "seed": generator.randrange(2**31),
    }
    workload = Path(__file__).resolve().parent / "workloads" / f"{name}.py"
    return {
        "title": "Healthy variants",
        "stack": STACK,
        **({"model": name} if name in MODELS else {"workload": str(workload)}),
        "dtype": dtype,
        "flags": flags,
        "variants": variants,
        "invariants": ["weight_shapes", "loss", "gradients", "weights", "finite", "replicas"],
    }
