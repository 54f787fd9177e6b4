"""Every difference between versions of torch and Thunder, found by probing and never by version number."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from repro.worker.unsupported import Unsupported


def _find(attribute: str, *modules: str) -> Any:
    """`attribute` of the first module that exists and has it, or None."""
    for name in modules:
        try:
            found = getattr(importlib.import_module(name), attribute, None)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            continue
        if found is not None:
            return found
    return None


def _thunder_version() -> str:
    return str(_find("__version__", "thunder"))


def fsdp2(device: torch.device) -> tuple[Any, Any]:
    """`fully_shard` and `MixedPrecisionPolicy`."""
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    fully_shard = _find("fully_shard", *homes)
    if fully_shard is None:
        raise Unsupported(f"torch {torch.__version__} has no FSDP2")
    # FSDP2 was tied to CUDA streams for as long as it was private.
    if device.type == "cpu" and _find("fully_shard", homes[0]) is None:
        raise Unsupported(f"FSDP2 does not run on the CPU in torch {torch.__version__}")
    return fully_shard, _find("MixedPrecisionPolicy", *homes)


def fake_store() -> Any:
    """Importing it also registers the `fake` backend."""
    store = _find("FakeStore", "torch.testing._internal.distributed.fake_pg")
    if store is None:
        raise Unsupported(f"torch {torch.__version__} has no fake process group")
    return store()


def fsdp1_offsets(wrapped: torch.nn.Module) -> Iterator[tuple[torch.Tensor, int]]:
    """Each original parameter, with the index of the first element of it that this rank holds."""
    for module in wrapped.modules():
        handle = vars(module).get("_handle")
        if handle is not None:
            flat = handle.flat_param
            for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True):
                yield parameter, info.intra_param_start_idx or 0


def reduce_scatter_sums(device: torch.device) -> bool:
    """Whether the backend sums where it is asked to average, as gloo long did. Every rank must call this."""
    if dist.get_backend() != "gloo" or dist.get_world_size() == 1:
        return False
    result = torch.zeros(1, device=device)
    try:
        dist.reduce_scatter_tensor(result, torch.ones(dist.get_world_size(), device=device), op=dist.ReduceOp.AVG)
    except RuntimeError:  # A refusal misleads nobody.
        return False
    return bool(result.item() > 1)


def averaging_reduce_scatter() -> AbstractContextManager[Any]:
    """Makes `reduce_scatter_tensor` average when asked to, as it does over NCCL."""
    original = dist.distributed_c10d.reduce_scatter_tensor

    def replacement(output: torch.Tensor, whole: torch.Tensor, op: Any = dist.ReduceOp.SUM, **options: Any) -> Any:
        if op == dist.ReduceOp.AVG:
            whole, op = whole / dist.get_world_size(options.get("group")), dist.ReduceOp.SUM
        return original(output, whole, op=op, **options)

    return mock.patch.object(dist.distributed_c10d, "reduce_scatter_tensor", replacement)


def cudnn_attention_first() -> AbstractContextManager[Any]:
    kernel, backend = _find("sdpa_kernel", "torch.nn.attention"), _find("SDPBackend", "torch.nn.attention")
    if kernel is None or "set_priority" not in inspect.signature(kernel).parameters:
        raise Unsupported(f"use_sdpa: torch {torch.__version__} cannot order its attention backends")
    order = [backend.CUDNN_ATTENTION, backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION, backend.MATH]
    context: AbstractContextManager[Any] = kernel(order, set_priority=True)
    return context


def thunderfx_backend() -> Any:
    backend = _find("ThunderCompiler", "thunder.dynamo")
    if backend is None:
        raise Unsupported(f"Thunder {_thunder_version()} has no ThunderFX")
    return backend


def thunderfx_functions(backend: Any) -> list[Any]:
    """The functions that ThunderFX gave to thunder.jit."""
    if hasattr(backend, "subgraph_infos"):
        return [function for info in backend.subgraph_infos for function in info.thunder_compiled_fns or []]
    return list(getattr(backend, "thunder_fns", []))


def thunder_buffer(module: Any, path: str) -> torch.Tensor:
    """Some builds file the buffers that they materialize among the parameters, and leave the model's on meta."""
    buffer = module.get_buffer(path)
    return getattr(module, "_overrides_parameters", {}).get(path, buffer) if buffer.is_meta else buffer


def thunder_wraps_after_jit(wrapper: Any, wanted: bool) -> bool:
    """Whether to apply Thunder's `ddp` or `fsdp` to a jitted module: as wanted, if this Thunder can do both."""
    try:
        source = inspect.getsource(wrapper)
    except OSError:
        return wanted
    if "if not isinstance(model, ThunderModule)" in source:
        return True
    # Before it learnt of jitted modules, `ddp` took one without complaint and then synchronized nothing.
    return wanted and "ThunderModule" in source
