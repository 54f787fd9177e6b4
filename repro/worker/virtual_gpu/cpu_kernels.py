"""Runs one operator on CUDA tensors with the CPU's kernel, and keeps what a GPU does differently where that shows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from repro.worker.operators import OperatorCall, is_written, with_tensors_for_numbers
from repro.worker.virtual_gpu.attention import FUSED_ATTENTION, compute_attention
from repro.worker.virtual_gpu.process import stop_rank

_CPU = torch.device("cpu")
_MIXES_DEVICES = ("aten::copy_", "aten::_foreach_copy_", "aten::index", "aten::_index_put_impl_", "aten::_ctc_loss")
"""The operators that a GPU lets take tensors from the CPU or from another GPU."""
_NORMS = ("aten::linalg_vector_norm", "aten::_foreach_norm", "aten::norm")
_SOFTMAX = ("aten::_softmax", "aten::_log_softmax")
_SOFTMAX_BACKWARD = ("aten::_softmax_backward_data", "aten::_log_softmax_backward_data")


class HostAliases:
    """Gives the arguments of one call as the CPU needs them, and turns its results into CUDA tensors again."""

    def __init__(self) -> None:
        self.devices: list[torch.device] = []
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each CUDA tensor among the arguments, with the CPU tensor that stands for it."""

    def for_cpu(self, value: Any, may_grow: bool = False) -> Any:
        """Return an argument for the CPU. An empty `out` tensor, which `may_grow`, gets memory of its own."""
        if isinstance(value, (list, tuple)):
            return [self.for_cpu(member, may_grow) for member in value]
        if isinstance(value, torch.Generator) and value.device.type == "cuda":
            return None
        if isinstance(value, torch.device) and value.type == "cuda":
            self.devices.append(value)
            return _CPU
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        alias = torch.empty(0, dtype=value.dtype, device=_CPU)
        if value.numel() or not may_grow:
            storage = value.untyped_storage()
            same_bytes = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
            alias.set_(same_bytes, value.storage_offset(), value.shape, value.stride())
            torch._C._set_conj(alias, value.is_conj())
            torch._C._set_neg(alias, value.is_neg())
        self.devices.append(value.device)
        self.pairs.append((value, alias))
        return alias

    def for_gpu(self, result: Any) -> Any:
        """Return a result of the CPU's kernel with CUDA tensors in it."""
        if isinstance(result, (list, tuple)):
            members = list(map(self.for_gpu, result))
            return members if isinstance(result, list) else tuple(members)
        if not isinstance(result, torch.Tensor):
            return result
        if (original := next((tensor for tensor, alias in self.pairs if alias is result), None)) is not None:
            return original
        if 0 in result.stride():  # An expanded tensor cannot be copied into.
            result = result.contiguous()
        tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=self.devices[0])
        HostAliases().for_cpu(tensor).copy_(result)
        return tensor

    def resize_outputs(self) -> None:
        """Give each CUDA tensor the shape and the values of its alias, if the kernel has resized that."""
        for tensor, alias in self.pairs:
            if tensor.shape != alias.shape:
                values = alias.clone()
                HostAliases().for_cpu(tensor.resize_(alias.shape)).copy_(values)


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Keep the script's autocast, default device and other modes away from the operators that are called in here."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def run_on_cpu(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run an operator as its CUDA kernel would. The dispatcher calls this in place of that kernel."""
    with plain_dispatch():
        call, aliases = OperatorCall(operator, with_tensors_for_numbers(operator, arguments), keywords), HostAliases()
        if call.name not in _MIXES_DEVICES:
            _require_one_device(call)
        on_cpu = [aliases.for_cpu(value) for value in call.arguments]
        outputs = {parameter.name for parameter in operator._schema.arguments if parameter.is_out}
        named = {name: aliases.for_cpu(value, name in outputs) for name, value in keywords.items()}
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and not FUSED_ATTENTION.fullmatch(call.name)
        with _drawing_like_gpu(call, aliases.devices[0]) if is_random else nullcontext():
            result = _compute(call, on_cpu, named)
        aliases.resize_outputs()
        if call.name == "aten::copy_":  # Its result is on the CPU if its target is.
            return arguments[0]
        return aliases.for_gpu(result)


def _compute(call: OperatorCall, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Call the CPU's kernel, or compute the same in another way where only CUDA has a kernel or an option."""
    if call.name in _SOFTMAX and arguments[2]:  # Only CUDA takes 16 bits and returns 32.
        arguments = [arguments[0].float(), arguments[1], False]
    if call.name in _SOFTMAX_BACKWARD and not keywords:
        return call.operator(*arguments[:3], arguments[0].dtype).to(arguments[3])
    if call.name == "aten::_fused_rms_norm":
        return _rms_norm(*arguments)
    if call.name == "aten::_fused_rms_norm_backward":
        return _rms_norm_backward(*arguments)
    if call.name in _NORMS and "out" not in keywords:
        return _precise_norm(call.operator, arguments, keywords)
    if FUSED_ATTENTION.fullmatch(call.name):
        return compute_attention(OperatorCall(call.operator, tuple(arguments), keywords))
    try:
        return call.operator(*arguments, **keywords)
    except NotImplementedError as error:
        if "'CPU' backend" not in str(error):
            raise
        stop_rank(f"only CUDA has a kernel for {call.name}, so this needs a real GPU")


def _precise_norm(operator: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Compute a norm in double precision. A GPU adds in a tree, but the CPU's error grows with the tensor's size."""

    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, torch.float64)

    rough = operator(*arguments, **keywords)  # This has the right dtype, and overflows where a GPU would.
    wide = tree_map_only(torch.Tensor, lambda tensor: tensor.to(widened(tensor.dtype)), (arguments, keywords))
    wide_arguments, wide_keywords = tree_map_only(torch.dtype, widened, wide)
    precise = operator(*wide_arguments, **wide_keywords)
    return tree_map(lambda norm, exact: exact.to(norm.dtype).where(norm.isfinite(), norm), rough, precise)


def _rms_norm(inputs: Any, shape: list[int], weight: Any = None, epsilon: float | None = None) -> tuple[Any, Any]:
    precise = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    mean_square = precise.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(precise.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return (precise * scale * (1 if weight is None else weight)).to(inputs.dtype), scale


def _rms_norm_backward(gradient: Any, inputs: Any, shape: list[int], scale: Any, weight: Any, wanted: Any) -> Any:
    normalized, gradient = inputs * scale, gradient.to(scale.dtype)
    weighted = gradient if weight is None else gradient * weight
    projection = (weighted * normalized).mean(tuple(range(-len(shape), 0)), keepdim=True)
    of_inputs = ((weighted - normalized * projection) * scale).to(inputs.dtype) if wanted[0] else None
    return of_inputs, (gradient * normalized).sum_to_size(shape).to(weight.dtype) if wanted[1] else None


def _require_one_device(call: OperatorCall) -> None:
    """Raise the error of a GPU if the tensors are on several devices. A scalar on the CPU may be read, as there."""
    devices: dict[str, None] = {}
    for parameter, value in call.parameters():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, torch.Tensor) and (tensor.is_cuda or tensor.dim() or is_written(parameter)):
                devices[str(tensor.device)] = None
    is_list_operator = call.name.startswith(("aten::_foreach", "aten::_fused"))  # Each place may have its own device.
    if len(devices) > 1 and not is_list_operator:
        first, second, *_ = devices
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
        )


@contextmanager
def _drawing_like_gpu(call: OperatorCall, device: torch.device) -> Iterator[None]:
    """Seed the CPU's generator from the GPU's for one call, and advance only the GPU's.

    A script can then seed, save and restore the two apart, as activation checkpointing and DTensor do.
    """
    given = (value for _, value in call.parameters() if isinstance(value, torch.Generator))
    index = torch.cuda.current_device() if device.index is None else device.index
    generator = next(given, torch.cuda.default_generators[index])
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    state, offset = torch.default_generator.get_state(), generator.get_offset()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
    generator.set_offset(offset + 4)  # An offset must be a multiple of four.
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
