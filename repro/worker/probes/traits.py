"""Watches a workload's forward for what makes rounding matter more than its dtype says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_KINKED = {"relu", "relu_", "leaky_relu", "leaky_relu_", "prelu", "relu6", "abs"}
_ROUTING = {"topk", "argmax", "argmin", "argsort", "sort"}
_REACH = {"float32": 2.0**-21, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""How far rounding may have moved a value, as a share of its tensor's root mean square."""
_RMS_PER_MEDIAN = 1.48
"""Of the size of a normal variable."""


class Traits(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__()
        self._device = device.type
        self._names: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(id(parameter), []).append(name)
        self.order: list[str] = []
        self.autocast: str | None = None
        self.routes = False
        self.kinks = dict.fromkeys(_REACH, 0.0)
        """By dtype: the largest share of one function's inputs that lie within its rounding of the kink."""

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if torch.is_autocast_enabled(self._device):
            self.autocast = str(torch.get_autocast_dtype(self._device)).removeprefix("torch.")
        for each in tree_leaves((args, kwargs)) if name not in ("__get__", "size", "dim") else ():
            self.order += self._names.pop(id(each), [])
        self.routes |= name in _ROUTING
        if name in _KINKED and args and args[0].is_floating_point() and args[0].numel():
            inputs = args[0].detach()
            sizes, positive = inputs.abs(), inputs[inputs > 0]  # A mask makes inputs hugely negative.
            typical = _RMS_PER_MEDIAN * float((positive if len(positive) else sizes).median())
            for dtype, reach in _REACH.items():
                near = int(((sizes > 0) & (sizes < reach * typical)).sum())
                self.kinks[dtype] = max(self.kinks[dtype], near / sizes.numel())
        return func(*args, **(kwargs or {}))
