"""Builds the LitGPT model, and knows the few facts about it that the rest of the worker needs."""

from __future__ import annotations

import torch
from litgpt.config import Config
from litgpt.model import GPT, Block

from repro.contract.job import Model

__all__ = ["GPT", "Block", "build_model", "initial_buffers", "initialize"]


def build_model(spec: Model, device: torch.device) -> GPT:
    with device:
        model = GPT(Config.from_name(spec.name, **spec.config))
    if spec.tie_embeddings:
        model.transformer.wte.weight = model.lm_head.weight
    return model.to(dtype=getattr(torch, spec.dtype))


def initial_buffers(model: GPT) -> dict[str, torch.Tensor]:
    """The buffers that do not start at zero: the RoPE tables."""
    cos, sin = model.rope_cache(device=torch.device("cpu"))
    return {"cos": cos, "sin": sin}


@torch.no_grad()  # type: ignore[untyped-decorator]
def initialize(model: GPT) -> None:
    """Fill in a model that was moved off the meta device empty.

    LitGPT's own initializer leaves norms and buffers as uninitialized memory, which no run could repeat.
    """
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(1 if name.endswith("weight") else 0)
    tables = initial_buffers(model)
    for name, buffer in model.named_buffers():
        buffer.copy_(tables.get(name, torch.zeros(())))
    model.apply(model._init_weights)
