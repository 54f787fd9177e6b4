"""Lets the worker see the ATen operators that run on plain tensors, without changing what torch does with them.

A TorchDispatchMode would change it: under one, autograd stops accumulating in place and Dynamo stops compiling.
So we register kernels under a dispatch key that torch leaves to projects outside its own tree.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

_KEY_NAME = "Fake"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_LOWER_KEYS = torch._C._dispatch_keyset_full_after(_KEY).remove(torch._C.DispatchKey.PythonDispatcher)
_PLAIN_KEYS = tuple(getattr(torch._C.DispatchKey, name) for name in ("CUDA", "CPU", "BackendSelect"))
_OVERWRITE_SELF = ("aten::copy_", "aten::fill_", "aten::zero_")


@dataclass(frozen=True)
class OperatorCall:
    """One call of an ATen operator."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        """The name without its overload, such as `aten::add`."""
        return str(self.operator._schema.name)

    def parameters(self) -> Iterator[tuple[Any, Any]]:
        """Yield each parameter of the operator's schema that was given a value, with that value."""
        parameters = self.operator._schema.arguments
        yield from zip(parameters, self.arguments, strict=False)
        yield from ((param, self.keywords[param.name]) for param in parameters if param.name in self.keywords)

    def written_tensors(self) -> list[torch.Tensor]:
        """Return the CUDA tensors among the arguments that the operator changes."""
        return cuda_tensors([value for parameter, value in self.parameters() if is_written(parameter)])

    def read_tensors(self) -> list[torch.Tensor]:
        """Return the CUDA tensors among the arguments, except those whose every byte the operator replaces."""
        tensors = []
        for parameter, value in self.parameters():
            replaced = is_written(parameter) and (parameter.is_out or self.name in _OVERWRITE_SELF)
            tensors += [tensor for tensor in cuda_tensors(value) if not (replaced and tensor.is_contiguous())]
        return tensors


OperatorObserver = Callable[[OperatorCall, Callable[[], Any]], Any]
"""A function that is given a call and a function that runs it, and that returns the call's result."""

_observers: list[OperatorObserver] = []


def cuda_tensors(value: Any) -> list[torch.Tensor]:
    """Return the dense CUDA tensors in an argument or a result. torch's pytree would keep them alive in a cycle."""
    if isinstance(value, (list, tuple)):
        return [tensor for member in value for tensor in cuda_tensors(member)]
    return [value] if isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided else []


@cache
def reserve_dispatch_key() -> Any:
    """Turn our key on, with no kernel behind it. Call it before compiling: Dynamo recompiles when the keys change."""
    library = torch.library.Library("_", "IMPL")
    if not torch._C._dispatch_has_backend_fallback(_KEY):
        library.m.fallback_fallthrough(_KEY_NAME)
    include_dispatch_key()
    return library


def include_dispatch_key() -> None:
    """Let the observers see this thread's operators. Autograd's own threads inherit that."""
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)


@contextmanager
def observing(observer: OperatorObserver) -> Iterator[None]:
    """Pass every operator that computes through `observer`, on this thread and on those of its backward passes."""
    reserve_dispatch_key()
    library = None if _observers else _register_kernels()
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
        if library:
            library._destroy()


def unobserved() -> Any:
    """Return a context in which operators go past the observers."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY))


def _register_kernels() -> Any:
    """Register `_kernel` for every operator that computes, and return the library that holds the registrations."""
    library, kernel = torch.library.Library("aten", "IMPL"), torch.compiler.disable(_kernel)
    for operator in filter(_computes, operators_in("aten")):
        library.impl(operator, partial(kernel, operator), _KEY_NAME, with_keyset=True)
    return library


def operators_in(namespace: str) -> Iterator[Any]:
    """Yield every overload of every operator that the dispatcher has in a namespace, such as `aten`."""
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith(f"{namespace}::"):
            packet, _, overload = full_name.partition("::")[2].partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _computes(operator: Any) -> bool:
    """Return whether the operator writes values to tensors by itself, and not only by calling other operators."""
    schema, has_kernel = operator._schema, partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return False
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
        return False
    if any(str(parameter.type) in ("Storage", "Stream") for parameter in schema.arguments):
        return False
    return schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns)


def is_written(parameter: Any) -> bool:
    """Return whether an operator changes the argument for this parameter of its schema."""
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _kernel(operator: Any, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run an operator through the observers. The dispatcher calls this for our key."""
    with torch._C.DisableTorchFunction():
        call = OperatorCall(operator, with_tensors_for_numbers(operator, arguments), keywords)
        keys = keys & _LOWER_KEYS
        if keys.highestPriorityTypeId() not in _PLAIN_KEYS:  # It is a tensor subclass, or a compiler is tracing.
            return _dispatch_again(call)
        run = partial(_redispatch, call, keys)
        for observer in _observers:
            run = partial(observer, call, run)
        return run()


def _redispatch(call: OperatorCall, keys: Any) -> Any:
    """Run the call with the kernel that would have run without our key."""
    # An operator that is given a number may wrap it in a CUDA tensor for another, and Python cannot be handed that.
    if any(
        isinstance(parameter.type, torch.NumberType) or _is_wrapped_number(parameter, value)
        for parameter, value in call.parameters()
    ):
        return _dispatch_again(call)
    return call.operator.redispatch(keys, *call.arguments, **call.keywords)


def _is_wrapped_number(parameter: Any, value: Any) -> bool:
    """Return whether a number was passed for a tensor. torch wraps it internally, but hands Python the number."""
    return isinstance(value, (int, float, complex)) and isinstance(parameter.type, torch.TensorType)


def with_tensors_for_numbers(operator: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace wrapped numbers by tensors that promote alike, since few operators accept a number from Python."""
    numbers = list(map(_is_wrapped_number, operator._schema.arguments, arguments))
    if not any(numbers) or torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return arguments
    other = next((value for value in arguments if isinstance(value, torch.Tensor)), 0)
    with unobserved():
        return tuple(
            torch.tensor(value, dtype=torch.result_type(other, value), device="cpu") if is_number else value
            for value, is_number in zip(arguments, numbers, strict=True)
        )


def _dispatch_again(call: OperatorCall) -> Any:
    """Run the call from the top of the dispatcher, with our key excluded."""
    with unobserved():
        return call.operator(*call.arguments, **call.keywords)
