"""Generates, from a seed, cases whose variants all train the same thing, so that any violation is a false alarm."""

import random
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from benchmarks.faults.kinds import STACK, published

MODELS = [
    "Llama-3-8B",
    "pythia-1b",
    "falcon-7b",
    "Gemma-2-2b",
    "phi-2",
    "Qwen3-4B",
    "OLMo-2-1124-7B",
    "Mixtral-8x7B-v0.1",
]
WORKLOADS = ["relu", "attention", "convolution", "regularised", "experts"]
PUBLISHED = ["bert", "gpt2", "t5", "vit", "mixtral", "resnet", "mobilenet", "convnext"]
"""The architectures of `workloads/published.py`, whose code is that of transformers, timm and torchvision."""
DTYPES = ["float32", "bfloat16"]
_RANKS = {4: [2, 2, 2, 4], 6: [2, 2, 3]}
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
_NEVER_COMPILED = ["regularised", "Mixtral-8x7B-v0.1"]
"""A compiler draws other random numbers than eager mode does, and Thunder cannot trace LitGPT's experts."""
_COMPILED: dict[str, dict[str, Any]] = {
    "thunder": {"compile": "thunder_jit"},
    "thunder-ddp": {"compile": "thunder_jit", "distributed_mode": "ddp"},
    "thunder-fsdp": {"compile": "thunder_jit", "distributed_mode": "fsdp"},
    "thunderfx": {"compile": "thunder_dynamo"},
    "inductor": {"compile": "inductor"},
}


def healthy_cases(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the cases by name, which have 508 comparisons in all. Few are compiled, since that is most of the time."""
    for name, dtype, repeat in product(PUBLISHED, DTYPES, (1, 2)):
        yield f"{name}-{dtype}-{repeat}", published_case(name, dtype, f"{seed} {repeat}")
    for name, dtype, repeat in product(WORKLOADS, DTYPES, (1, 2)):
        compiled = int(repeat == 1 and name not in _NEVER_COMPILED)
        yield f"{name}-{dtype}-{repeat}", healthy_case(name, dtype, f"{seed} {repeat}", compiled, 9 - compiled)
    for name, dtype in zip(MODELS, cycle(DTYPES if seed % 2 else DTYPES[::-1])):
        compiled = int(name not in _NEVER_COMPILED)
        yield f"{name}-{dtype}", healthy_case(name, dtype, seed, compiled, 5 - compiled)


def published_case(name: str, dtype: str, seed: str) -> dict[str, Any]:
    """Return a case with nine eager variants of a published architecture, a third of them on other kernels."""
    case = healthy_case(name, dtype, seed, compiled=0, wrapped=9) | published(name)
    case["env"]["PYTHONPATH"] = str(Path(__file__).resolve().with_name("preload"))
    for variant in list(case["variants"].values())[1::3]:
        variant["env"] = {"OTHER_KERNELS": "1"}
    return case


def healthy_case(name: str, dtype: str, seed: int | str, compiled: int, wrapped: int) -> dict[str, Any]:
    """Return a case with a reference, `wrapped` more eager variants and `compiled` compiled ones."""
    generator = random.Random(f"{seed} {name} {dtype}")
    variants, batch = {}, generator.choice(list(_RANKS))
    eager = islice(cycle(generator.sample(list(_WRAPPED), len(_WRAPPED))), wrapped + 1)
    for number, mode in enumerate([*eager, *generator.sample(list(_COMPILED), compiled)]):
        variants[f"{number}-{mode}"] = {
            "flags": (_WRAPPED | _COMPILED)[mode],
            "gpus_per_node": generator.choice(_RANKS[batch] if mode in _WRAPPED else [2]),
            "optimizer": {"implementation": generator.choice(["loop", "loop", "foreach", "fused"])},
        }
    flags = {
        "max_iters": generator.choice([1, 2, 3, 5, 10, 20]),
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
