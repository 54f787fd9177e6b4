"""How far a model must shrink for real ranks to share one GPU. No verdict rests on the estimates."""

from typing import Any

from repro.case.variant import Variant
from repro.models.litgpt.downscale import reduced
from repro.models.litgpt.model import SizedModel, shrunk_model
from repro.protocol.records import CONTEXT_BYTES

_GLOO_PARAMETERS = 1e9
"""Parameters times ranks. gloo moves them through the host several times a step; past this, steps take minutes."""
_FACTORS = (1, 2, 4, 8, 16, 32, 64)


def for_one_gpu(model: SizedModel, variant: Variant, peers: list[Variant], divisors: set[int], free: int) -> SizedModel:
    """The largest of: the model itself, two layers of it, and that halved in width and length again and again.

    It must fit each of `peers`, so that one model shrinks alike in all.
    """
    for factor in _FACTORS:
        if all(_fits(model.sized, peer, free) for peer in peers):
            break
        model = shrunk_model(model, variant, divisors, reduced(model.full, factor))
    return model


def _fits(config: dict[str, Any], variant: Variant, free: int) -> bool:
    ranks = variant.resolved_flags.ranks
    parameters, per_rank = estimate(config, variant)
    fits = ranks * (CONTEXT_BYTES + per_rank) <= 0.9 * free
    return fits and (ranks == 1 or ranks * parameters <= _GLOO_PARAMETERS)


def estimate(config: dict[str, Any], variant: Variant) -> tuple[int, int]:
    """The model's parameters, and the bytes of a rank that trains it unsharded."""
    size = 4 if variant.dtype == "float32" else 2
    width, layers, vocabulary = config["n_embd"], config["n_layer"], config["padded_vocab_size"]
    hidden = config.get("moe_intermediate_size") or config["intermediate_size"]
    attention = (2 * config["n_head"] + 2 * config["n_query_groups"]) * config["head_size"]
    parameters = width * (2 * vocabulary + layers * (attention + 3 * hidden * max(1, config["n_expert"])))
    per_token = layers * (20 * width + 8 * hidden * max(1, config["n_expert_per_token"])) + 8 * vocabulary
    if config.get("attention_logit_softcapping"):  # No fused kernel: the attention scores are kept.
        per_token += 4 * layers * config["n_head"] * config["block_size"]
    tokens = variant.resolved_flags.training.micro_batch_size * config["block_size"]
    return parameters, size * (5 * parameters + tokens * per_token)  # Weights, gradients, AdamW, a bucket.
