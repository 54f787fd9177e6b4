"""Watches a model during calibration for operations that make rounding matter more than its dtype suggests."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from repro.protocol.records import REACHES
from repro.worker.models.base import dtype_name

_BREAKS_AT_ZERO = re.compile(r"(relu|leaky_relu|_prelu_kernel|abs|sign)_?")
_BREAKS_AT_BOUNDS = re.compile(r"(hardtanh|clamp|clamp_min|clamp_max|threshold|[gl][te]|maximum|minimum)_?")
"""These two are the operators whose value or derivative jumps where an input equals 0, or another argument."""
_ROUTES = re.compile(r"topk|argmax|argmin|sort")
_SELECTS = re.compile(rf"{_ROUTES.pattern}|max|min|kthvalue|(adaptive_)?max_pool\dd(_with_indices)?")
"""The operators that select among their inputs, and return the indices of those that they selected."""
_RMS_PER_MEDIAN = 1.48
"""The root mean square of a normal variable, divided by the median of its absolute value."""


@dataclass
class SeenOps:
    """What one rank saw the model do in one step."""

    close_choices: dict[str, float] = field(default_factory=lambda: dict.fromkeys(REACHES, 0.0))
    """By key of `REACHES`, the largest share of one call's discrete choices that so small a change could reverse."""
    autocast: str | None = None
    """The autocast dtype, if any operation ran under autocast."""
    routes: bool = False
    """Whether the model selected among values, as an MoE router does."""


class FunctionObserver(TorchFunctionMode):  # type: ignore[misc]
    """Notes any autocast in `seen`, and the order in which the parameters are first used."""

    def __init__(self, seen: SeenOps, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__()
        self._seen, self._device_type = seen, device.type
        self._unused_parameters: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._unused_parameters.setdefault(id(parameter), []).append(name)
        self.parameter_order: list[str] = []

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled(self._device_type):
            self._seen.autocast = dtype_name(torch.get_autocast_dtype(self._device_type))
        if getattr(func, "__name__", "") not in ("__get__", "size", "dim"):  # Reading a shape is not using a parameter.
            for argument in tree_leaves((args, kwargs)) if self._unused_parameters else ():
                self.parameter_order += self._unused_parameters.pop(id(argument), [])
        return func(*args, **(kwargs or {}))


class ChoiceObserver(TorchDispatchMode):  # type: ignore[misc]
    """Counts in `seen` the discrete choices that are so close that a tiny change of an input could reverse them.

    A reversed choice changes a gradient by far more than rounding does, and two healthy runs may choose differently.
    """

    def __init__(self, seen: SeenOps, device: torch.device) -> None:
        super().__init__()
        self._seen, self._generator = seen, torch.Generator(device).manual_seed(0)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if not args or not _is_computed_from_weights(args[0]):
            return func(*args, **kwargs)
        inputs = args[0].detach()
        if _BREAKS_AT_ZERO.fullmatch(name):
            self._count_near(inputs, 0.0)
        elif _BREAKS_AT_BOUNDS.fullmatch(name):
            for bound in (bound for bound in args[1:] if bound is not None):
                self._count_near(inputs, bound)
        elif _SELECTS.fullmatch(name) and inputs.device == self._generator.device:
            self._seen.routes |= _ROUTES.fullmatch(name) is not None
            self._count_reversed(inputs, lambda changed: tree_leaves(func(changed, *args[1:], **kwargs))[-1])
        return func(*args, **kwargs)

    def _count_near(self, inputs: torch.Tensor, bound: torch.Tensor | float) -> None:
        """Count the inputs near a bound. One that equals it, as padding may, was not put there by rounding."""
        distances, scale = (inputs - bound).abs(), _typical_size(inputs)
        self._note({key: (distances > 0) & (distances < reach * scale) for key, reach in REACHES.items()})

    def _count_reversed(self, inputs: torch.Tensor, select: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Count the selected indices that change when noise of each size is added to the inputs or subtracted."""
        if (chosen := select(inputs)).is_floating_point():  # This overload returns no indices.
            return
        noise = torch.empty_like(inputs).normal_(generator=self._generator) * _typical_size(inputs) * (inputs != 0)
        changes = ((key, noise * reach) for key, reach in REACHES.items())
        self._note({key: (select(inputs + by) != chosen) | (select(inputs - by) != chosen) for key, by in changes})

    def _note(self, is_close: dict[str, torch.Tensor]) -> None:
        for key, flags in is_close.items():
            self._seen.close_choices[key] = max(self._seen.close_choices[key], int(flags.sum()) / max(1, flags.numel()))


def _is_computed_from_weights(value: Any) -> bool:
    """Return whether a value is a dense tensor that depends on the weights. No other can differ between variants."""
    is_dense = (
        type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
    )
    return bool(is_dense and value.requires_grad and value.is_floating_point() and value.numel())


def _typical_size(inputs: torch.Tensor) -> float:
    """Estimate the root mean square from the positive inputs if there are any, since a mask makes others huge."""
    positive = inputs[inputs > 0]
    return _RMS_PER_MEDIAN * float((positive if len(positive) else inputs.abs()).median())
