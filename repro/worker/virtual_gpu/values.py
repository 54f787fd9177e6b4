"""Computes small integer and boolean results on the CPU, and stops a launch that reads any other value.

Models branch on such results, for example on whether a mask is all ones. stand_in/values.c tracks which bytes of
device memory hold their true values, and calls back here before the host reads any that do not.
"""

import ctypes
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from repro.worker.operators import OperatorCall, cuda_tensors, unobserved
from repro.worker.rank_log import Unsupported
from repro.worker.virtual_gpu.process import stop_rank

MOST_ELEMENTS = 1 << 16
"""Results with more elements than this are not computed."""
_MOST_ARITHMETIC_ELEMENTS = 16
"""The limit for floating-point arithmetic. It admits the constants that Inductor folds on the device and reads."""

_TORCH = str(Path(torch.__file__).parent)
_WORKER = str(Path(__file__).parent.parent)
_OUR_WRAPPERS = (_WORKER, f"{_TORCH}/_ops.py", f"{_TORCH}/_dynamo/eval_frame.py")
_CONSTANT_FOLDING_FILE = f"{_TORCH}/_inductor/constant_folding.py"
_HARMLESS_READS = re.compile(
    r"""
    # DDP, FSDP and DTensor read what the other ranks sent, only to check that it equals their own.
    /torch/distributed/utils\.py:_verify_param_shape_across_processes$
    | /torch/distributed/fsdp/_exec_order_utils\.py:
    | /torch/distributed/_?tensor/_?random\.py:
    # ThunderFX notes the range of each input, for the scripts that it can write to repeat a graph.
    | /thunder/dynamo/utils\.py:(_get_min_and_val|_get_example_input_tensor_metadata)$
    """,
    re.VERBOSE,
)
"""Matches FILE:NAME of the functions that read values on which no memory use depends."""


class SmallValues:
    """An operator observer that computes small results, and tells the stand-in which bytes hold true values."""

    def __init__(self) -> None:
        self._stand_in = ctypes.PyDLL(None)
        if not hasattr(self._stand_in, "virtual_gpu_knows"):  # Going on could use a real GPU in its place.
            raise Unsupported("the virtual GPU could not be loaded; the cache may be on a disk that is mounted noexec")
        for function in ("virtual_gpu_knows", "virtual_gpu_remember", "virtual_gpu_forget"):
            getattr(self._stand_in, function).argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self._callback = ctypes.CFUNCTYPE(None)(torch.compiler.disable(self._on_unknown_read))
        self._stand_in.virtual_gpu_on_unknown_read(self._callback)

    def __call__(self, call: OperatorCall, run: Callable[[], Any]) -> Any:
        read, written = call.read_tensors(), call.written_tensors()
        is_random = torch.Tag.nondeterministic_seeded in call.operator.tags
        computable = not is_random and all(self._stand_in.virtual_gpu_knows(*_span(tensor)) for tensor in read)
        if computable and read and not written and _has_dynamic_shape(call):
            return _moved(_on_cpu(call), read[0].device)

        self._stand_in.virtual_gpu_enter_operator()
        try:
            result = run()
        finally:
            skipped_kernel = self._stand_in.virtual_gpu_leave_operator()
        if not skipped_kernel:  # Any work was done by copies or by other operators, which keep their own account.
            return result

        outputs = [*written, *cuda_tensors(result)]
        for tensor in outputs:
            self._stand_in.virtual_gpu_forget(*_span(tensor))
        if computable and _are_worth_computing(outputs, read) and _compute(call, result):
            for tensor in outputs:
                self._stand_in.virtual_gpu_remember(*_span(tensor))
        return result

    def _on_unknown_read(self) -> None:
        """End the rank with a reason, unless the code that reads the uncomputed value is known to be harmless."""
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_OUR_WRAPPERS)]
        if frames and _HARMLESS_READS.search(f"{frames[-1].filename}:{frames[-1].name}"):
            return
        reader = next((frame for frame in reversed(frames) if not frame.filename.startswith((_TORCH, "<"))), None)
        if reader and (reader.line or "").startswith("print("):  # The value only goes to the output.
            return
        if any(frame.filename == _CONSTANT_FOLDING_FILE for frame in frames):
            stop_rank(
                f"Inductor's constant folding in torch {torch.__version__} reads a tensor that the virtual GPU does "
                "not compute; the compiled code may depend on it, so this needs a real GPU or a later torch"
            )
        where = f"{Path(reader.filename).name}:{reader.lineno} in {reader.name}" if reader else "torch"
        stop_rank(
            f"{where} reads a value that the virtual GPU does not compute, as an MoE router would; "
            "memory may depend on it, so this needs a real GPU"
        )


def _has_dynamic_shape(call: OperatorCall) -> bool:
    """Return whether the result's shape depends on values. Indexing has the tag too, but calls `nonzero` for that."""
    return torch.Tag.dynamic_output_shape in call.operator.tags and call.name != "aten::index"


def _are_worth_computing(outputs: list[torch.Tensor], read: list[torch.Tensor]) -> bool:
    """Return whether the outputs are small enough. Making or comparing a floating-point mask is not arithmetic."""
    is_arithmetic = all(any(tensor.is_floating_point() for tensor in tensors) for tensors in (outputs, read))
    most = _MOST_ARITHMETIC_ELEMENTS if is_arithmetic else MOST_ELEMENTS
    return all(tensor.numel() <= most for tensor in outputs)


def _compute(call: OperatorCall, result: Any) -> bool:
    """Write the true values of the call's results and written arguments, and return whether the CPU could."""
    try:
        values = _on_cpu(call)
    except (RuntimeError, IndexError):  # They stay unknown, which stops the launch if anything reads them.
        return False
    if not call.written_tensors():
        with unobserved():
            for target, value in zip(_as_list(result), _as_list(values), strict=True):
                if cuda_tensors(target):
                    _host_view(target).copy_(value)
    return True


def _on_cpu(call: OperatorCall) -> Any:
    """Run the call on the CPU, on the same bytes."""
    with unobserved():
        keywords = {name: _for_cpu(value) for name, value in call.keywords.items()}
        return call.operator(*map(_for_cpu, call.arguments), **keywords)


def _for_cpu(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_for_cpu(member) for member in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _host_view(value) if cuda_tensors(value) else value


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same bytes. The virtual GPU's memory is in the host's address space."""
    address, size = _span(tensor)
    if not size:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address of the tensor's first element, and the bytes from there to the end of its last."""
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def _moved(result: Any, device: torch.device) -> Any:
    return result.to(device) if isinstance(result, torch.Tensor) else tuple(tensor.to(device) for tensor in result)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]
