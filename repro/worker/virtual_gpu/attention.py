"""Computes CUDA's fused attention operators by the plain formula, for a script that selects one with `sdpa_kernel`.

torch still decides whether a fused kernel accepts the inputs, and raises its own error if none does.
"""

import math
import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from repro.worker.operators import OperatorCall
from repro.worker.virtual_gpu.process import stop_rank

FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?")


def compute_attention(call: OperatorCall) -> tuple[Any, ...]:
    """Return the results of a fused attention operator, forward or backward, whose arguments are CPU tensors."""
    name, named = call.name, {parameter.name: value for parameter, value in call.parameters()}
    if named.get("dropout_p") or named.get("return_debug_mask"):
        stop_rank(f"only CUDA has a kernel for {name} with dropout or a debug mask, so this needs a real GPU")
    group = named["query"].shape[1] // named["key"].shape[1]
    query = named["query"].float()
    key, value = (named[part].float().repeat_interleave(group, 1) for part in ("key", "value"))
    scale = query.shape[-1] ** -0.5 if named.get("scale") is None else named["scale"]
    scores = _masked(query @ key.mT * scale, named, is_flash="flash" in name)
    if not name.endswith("_backward"):
        return _forward_results(call, scores.softmax(-1) @ value, scores.logsumexp(-1))

    # The saved output and logsumexp are used as they are given, since ring attention passes those of all its blocks.
    gradient = call.arguments[0].float()
    weights = (scores - named["logsumexp"].flatten(2)[..., : query.shape[2], None]).exp()
    of_scores = weights * (gradient @ value.mT - (gradient * named["out"]).sum(-1, keepdim=True))
    of_key, of_value = (
        per_head.unflatten(1, (-1, group)).sum(2) for per_head in (of_scores.mT @ query * scale, weights.mT @ gradient)
    )
    gradients = [of_scores @ key * scale, of_key, of_value]
    if "grad_input_mask" in named:
        gradients.append(of_scores if named["grad_input_mask"][3] else None)
    return tuple(None if tensor is None else tensor.to(named["query"].dtype) for tensor in gradients)


def _masked(scores: Any, named: dict[str, Any], is_flash: bool) -> Any:
    """Add the bias and the causal mask. Flash attention aligns it with the last key, the others with the first."""
    if named.get("attn_bias") is not None:
        scores = scores + named["attn_bias"]
    if named.get("is_causal"):
        queries, keys = scores.shape[-2:]
        is_visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if is_flash else 0)
        scores = scores.masked_fill(~is_visible, -math.inf)
    if scores.isneginf().all(-1).any():
        stop_rank("a query of fused attention sees no key, and only a real GPU can tell what its kernel then gives")
    return scores


def _forward_results(call: OperatorCall, output: Any, logsumexp: Any) -> tuple[Any, ...]:
    """Return all that the forward gives, in the shapes and strides that torch's meta kernel states for it."""
    on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), call.arguments)
    shapes = call.operator(*on_meta, **call.keywords)
    results = tree_map_only(torch.Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"), tuple(shapes))
    results[0].copy_(output)
    if results[1] is not None and results[1].numel():
        results[1].flatten(2)[..., : logsumexp.shape[2]] = logsumexp
    return tuple(results)
