"""Makes a model draw the same random numbers in a higher precision as it drew in its own dtype.

Seeding the generators alike is not enough, because how many random bits an operation takes depends on its dtype. So an
operation that draws is run in the model's own dtype, and only its result is converted.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_DRAWS = re.compile(r"(bernoulli|normal|uniform|exponential|cauchy|log_normal|multinomial|poisson|randn?(_like)?)_?")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


@contextmanager
def drawing_as_in(own: torch.dtype, higher: torch.dtype, device: torch.device) -> Iterator[None]:
    """Within the block, a model that was converted from the dtype `own` to `higher` draws what it drew before."""
    with _Draws(own, higher), _FusedAttention(own, higher) if device.type == "cuda" else nullcontext():
        yield


def _converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """Return a nest of values in which every tensor of the old dtype, and that dtype itself, has become the new one."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(new) if value.dtype == old else value
        return new if value is old else value

    return tree_map(convert, values)


class _Draws(TorchDispatchMode):  # type: ignore[misc]
    """Runs the operators that return random numbers in the model's own dtype."""

    def __init__(self, own: torch.dtype, higher: torch.dtype) -> None:
        super().__init__()
        self._own, self._higher = own, higher

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name != "native_dropout" and not _DRAWS.fullmatch(name):
            return func(*args, **kwargs)
        lowered_args, lowered_kwargs = _converted((args, kwargs), self._higher, self._own)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # The adapter has raised this too.
        try:
            drawn = func(*lowered_args, **lowered_kwargs)
        finally:
            torch.set_default_dtype(default_dtype)
        if name == "native_dropout":  # Only its mask is random.
            (inputs, probability, is_training), mask = args, drawn[1]
            scale = 1.0 if is_training is False else 1 / (1 - probability) if probability < 1 else 0.0
            return inputs * mask * scale, mask
        return args[0].copy_(drawn) if name.endswith("_") else _converted(drawn, self._own, self._higher)


class _FusedAttention(TorchFunctionMode):  # type: ignore[misc]
    """Runs attention in the model's own dtype. On a GPU the dtype selects a kernel, which draws its own dropout."""

    def __init__(self, own: torch.dtype, higher: torch.dtype) -> None:
        super().__init__()
        self._own, self._higher = own, higher

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _ATTENTION:
            return func(*args, **(kwargs or {}))
        args, kwargs = _converted((args, kwargs or {}), self._higher, self._own)
        return _converted(func(*args, **kwargs), self._own, self._higher)
