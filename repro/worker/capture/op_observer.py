"""Watches a user's model for operations that make rounding matter more than the model's dtype suggests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from repro.worker.models.base import dtype_name

_RELU_LIKE = {"relu", "relu_", "leaky_relu", "leaky_relu_", "prelu", "relu6", "abs"}
"""The functions whose derivative jumps at 0, so that a tiny change of an input can change a gradient a lot."""
_ROUTING = {"topk", "argmax", "argmin", "argsort", "sort"}
_ROUNDING_REACH = {"float32": 2.0**-21, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""How far rounding may have moved a value, as a fraction of its tensor's root mean square."""
_RMS_PER_MEDIAN = 1.48
"""The root mean square of a normal variable, divided by the median of its absolute value."""


@dataclass
class SeenOps:
    """What one rank saw the model do in one step."""

    near_boundary: dict[str, float]
    """By dtype, the largest fraction of one ReLU-like call's inputs that lie within that dtype's rounding of 0."""
    autocast: str | None = None
    """The autocast dtype, if any operation ran under autocast."""
    routes: bool = False
    """Whether the model selected among values, as an MoE router does."""


class OpObserver(TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that fills in `seen`, and notes the order in which the parameters are first used."""

    def __init__(self, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__()
        self._device_type = device.type
        self._unused_parameters: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._unused_parameters.setdefault(id(parameter), []).append(name)
        self.parameter_order: list[str] = []
        self.seen = SeenOps(dict.fromkeys(_ROUNDING_REACH, 0.0))

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if torch.is_autocast_enabled(self._device_type):
            self.seen.autocast = dtype_name(torch.get_autocast_dtype(self._device_type))
        if name not in ("__get__", "size", "dim"):  # Reading a parameter's shape is not using it.
            for argument in tree_leaves((args, kwargs)):
                self.parameter_order += self._unused_parameters.pop(id(argument), [])
        self.seen.routes |= name in _ROUTING
        if name in _RELU_LIKE and args and args[0].is_floating_point() and args[0].numel():
            self._count_near_boundary(args[0].detach())
        return func(*args, **(kwargs or {}))

    def _count_near_boundary(self, inputs: torch.Tensor) -> None:
        # The scale comes from the positive inputs where there are any, because a mask makes others hugely negative.
        sizes, positive = inputs.abs(), inputs[inputs > 0]
        rms = _RMS_PER_MEDIAN * float((positive if len(positive) else sizes).median())
        for dtype, reach in _ROUNDING_REACH.items():
            near = int(((sizes > 0) & (sizes < reach * rms)).sum())
            self.seen.near_boundary[dtype] = max(self.seen.near_boundary[dtype], near / sizes.numel())
