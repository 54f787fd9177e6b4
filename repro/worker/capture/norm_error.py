"""Measures the error of the gradient norm that torch computes on the CPU. Clipping scales every gradient by it.

The kernel adds the squares one after another, so its error grows with the size of a tensor, to 0.3% at 30 million
elements. It therefore depends on the sharding, and no run of the reference alone can show it.
"""

import math
from typing import Any

import torch

from repro.worker.models.base import local_tensor

_FEWEST_ELEMENTS = 1 << 14
"""Below this size the error is less than the floor of every limit."""


def norm_error(optimizer: Any) -> float:
    """Return the relative error in the norm of this rank's large gradients on the CPU, or 0 if it has none."""
    rough = exact = 0.0
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if parameter.grad is not None and parameter.grad.is_cpu and parameter.grad.is_floating_point():
            gradient = local_tensor(parameter.grad)
            if gradient.numel() >= _FEWEST_ELEMENTS:
                rough += float(torch.linalg.vector_norm(gradient := gradient.float())) ** 2
                exact += float(gradient.square().sum())  # `sum` adds in a tree, whose error does not grow.
    return abs(math.sqrt(rough / exact) - 1) if 0 < exact < math.inf and rough < math.inf else 0.0
