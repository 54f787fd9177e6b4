"""Handles every difference between releases of torch and Thunder, by probing and never by version number."""

import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from repro.worker.rank_log import Unsupported

RECOMPUTE_OPTION = "enable_saved_for_backward_recomputation"
"""The option of `thunder.jit` by which the backward recomputes the tensors that the forward would have saved."""


def _optional_import(attribute: str, *modules: str) -> Any:
    """Return `attribute` of the first of the modules that exists and has it, or None."""
    for name in modules:
        try:
            value = getattr(importlib.import_module(name), attribute, None)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            continue
        if value is not None:
            return value
    return None


def fsdp2(device: torch.device) -> tuple[Any, Any]:
    """Return FSDP2's `fully_shard` and `MixedPrecisionPolicy`, wherever this torch keeps them."""
    modules = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    fully_shard = _optional_import("fully_shard", *modules)
    if fully_shard is None:
        raise Unsupported(f"torch {torch.__version__} has no FSDP2")
    # FSDP2 was tied to CUDA streams for as long as it was private.
    if device.type == "cpu" and _optional_import("fully_shard", modules[0]) is None:
        raise Unsupported(f"FSDP2 does not run on the CPU in torch {torch.__version__}")
    return fully_shard, _optional_import("MixedPrecisionPolicy", *modules)


def complete_cpu_streams() -> bool:
    """Give the CPU's streams the methods that FSDP2 calls, if they lack them, and return whether they did.

    They do nothing, as in later releases. This patches the stack under test, so the caller must say so in a note.
    """
    missing = [name for name in ("record_event", "wait_event") if not hasattr(torch.cpu.Stream, name)]
    for name in missing:
        setattr(torch.cpu.Stream, name, lambda *_: None)
    return bool(missing)


def dtensor_module() -> Any:
    """Return the module that has `DTensor` and its placements."""
    is_public = _optional_import("DTensor", "torch.distributed.tensor") is not None
    return importlib.import_module("torch.distributed.tensor" if is_public else "torch.distributed._tensor")


def fake_store() -> Any:
    """Return a store for the `fake` backend. Importing its class also registers that backend."""
    store = _optional_import("FakeStore", "torch.testing._internal.distributed.fake_pg")
    if store is None:
        raise Unsupported(f"torch {torch.__version__} has no fake process group")
    return store()


def fsdp1_offsets(wrapped: torch.nn.Module) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield each original parameter, with the logical index of the first element of it that this rank holds."""
    for module in wrapped.modules():
        handle = vars(module).get("_handle")
        if handle is not None:
            flat = handle.flat_param
            for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True):
                yield parameter, info.intra_param_start_idx or 0


def fsdp1_pieces(wrapper: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, slice, tuple[int, ...], int]]:
    """Yield the original parameters of one FSDP1 unit, with or without `use_orig_params`.

    Each has its name within the unit, the tensor that the optimizer steps, the part of that which is this parameter's,
    its whole shape, and the logical index of the first element that this rank holds.
    """
    flat = wrapper._handle.flat_param
    for index, (name, shape, info) in enumerate(zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)):
        begin = 0 if flat._params else info.offset_in_shard or 0
        part = slice(begin, begin + (info.numel_in_shard or 0))
        yield name, flat._params[index] if flat._params else flat, part, tuple(shape), info.intra_param_start_idx or 0


def reduce_scatter_sums(device: torch.device) -> bool:
    """Return whether the backend sums when it is asked to average, as gloo long did. Every rank must call this."""
    if dist.get_backend() != "gloo" or dist.get_world_size() == 1:
        return False
    result = torch.zeros(1, device=device)
    try:
        dist.reduce_scatter_tensor(result, torch.ones(dist.get_world_size(), device=device), op=dist.ReduceOp.AVG)
    except RuntimeError:  # A backend that refuses to average gives no wrong values.
        return False
    return bool(result.item() > 1)


def averaging_reduce_scatter() -> AbstractContextManager[Any]:
    """Return a context in which `reduce_scatter_tensor` averages when asked to, as it does over NCCL.

    This patches the stack under test, so the caller must say so in a note for the report.
    """
    original = dist.distributed_c10d.reduce_scatter_tensor

    def replacement(output: torch.Tensor, whole: torch.Tensor, op: Any = dist.ReduceOp.SUM, **options: Any) -> Any:
        if op == dist.ReduceOp.AVG:
            whole, op = whole / dist.get_world_size(options.get("group")), dist.ReduceOp.SUM
        return original(output, whole, op=op, **options)

    return mock.patch.object(dist.distributed_c10d, "reduce_scatter_tensor", replacement)


def cudnn_attention_first() -> AbstractContextManager[Any]:
    """Return a context in which scaled dot-product attention tries cuDNN before its other backends."""
    kernel = _optional_import("sdpa_kernel", "torch.nn.attention")
    backend = _optional_import("SDPBackend", "torch.nn.attention")
    if kernel is None or "set_priority" not in inspect.signature(kernel).parameters:
        raise Unsupported(f"use_sdpa: torch {torch.__version__} cannot order its attention backends")
    order = [backend.CUDNN_ATTENTION, backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION, backend.MATH]
    context: AbstractContextManager[Any] = kernel(order, set_priority=True)
    return context


def on_dynamo_limit(callback: Callable[[], None]) -> None:
    """Call `callback` whenever Dynamo leaves a function to eager mode because it has compiled it too often.

    The limit, the exception and the counter have all been renamed between releases, but the warning has not.
    """

    def watch(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            callback()
        return True

    logging.getLogger("torch._dynamo.convert_frame").addFilter(watch)


@cache
def import_thunder() -> str | None:
    """Import Thunder. If an installed Transformer Engine cannot be imported, hide it first and return its error.

    `import thunder` fails with it, whichever executors are wanted, as when it was built for another torch or finds no
    GPU driver. Hiding it patches the stack under test, so the compiler must say so in a note.
    """
    problem = None
    if importlib.util.find_spec("transformer_engine") is not None:
        try:
            importlib.import_module("transformer_engine.pytorch")
        except Exception as error:
            sys.modules["transformer_engine"] = None  # type: ignore[assignment]
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
    importlib.import_module("thunder")
    return problem


def thunder_has_recompute_option() -> bool:
    """Return whether Thunder reads `RECOMPUTE_OPTION`. It accepts any option silently, so this reads its source."""
    return RECOMPUTE_OPTION in inspect.getsource(importlib.import_module("thunder.core.transforms"))


def thunder_traces_checkpoints() -> bool:
    """Return whether Thunder can compile a call of `torch.utils.checkpoint`."""
    return _optional_import("checkpoint", "thunder.torch") is not None


def thunderfx_backend() -> Any:
    """Return the class of Thunder's backend for Dynamo."""
    backend = _optional_import("ThunderCompiler", "thunder.dynamo")
    if backend is None:
        raise Unsupported(f"Thunder {_optional_import('__version__', 'thunder')} has no ThunderFX")
    return backend


def thunderfx_functions(backend: Any) -> list[Any]:
    """Return the functions that ThunderFX has compiled with `thunder.jit`."""
    if hasattr(backend, "subgraph_infos"):
        return [function for info in backend.subgraph_infos for function in info.thunder_compiled_fns or []]
    return list(getattr(backend, "thunder_fns", []))


def thunder_buffer(module: Any, path: str) -> torch.Tensor:
    """Return the buffer that a jitted module really uses.

    Some builds store the buffers that they materialize among the parameters, and leave the model's on the meta
    device.
    """
    buffer = module.get_buffer(path)
    return getattr(module, "_overrides_parameters", {}).get(path, buffer) if buffer.is_meta else buffer


def thunder_wraps_after_jit(wrapper: Any, wanted: bool) -> bool:
    """Return whether Thunder's `ddp` or `fsdp` is to be applied to the jitted module: as wanted, if both orders work.

    This reads the wrapper's source, because no cheap call tells the releases apart. An early `ddp` accepts a jitted
    module without an error and then synchronizes nothing, so a probe would have to trace and train a model across the
    ranks. That would change Thunder's state and the memory of the process under test, and could show nothing where
    collectives move no data. If the line that is looked for is ever reworded, the wanted order is used, and a Thunder
    that refuses it raises an error.
    """
    try:
        source = inspect.getsource(wrapper)
    except OSError:
        return wanted
    if "if not isinstance(model, ThunderModule)" in source:
        return True
    return wanted and "ThunderModule" in source
