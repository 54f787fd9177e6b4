"""Puts gloo behind the name `nccl`, so that the collectives of CUDA tensors move real values between CPU ranks."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from repro.worker.operators import operators_in
from repro.worker.script.collectives import work_in
from repro.worker.virtual_gpu.cpu_kernels import HostAliases, plain_dispatch
from repro.worker.virtual_gpu.process import stop_rank

_NCCL_OPTIONS = ("pg_options", "backend_options", "device_id")
_in_flight: list[tuple[Any, HostAliases]] = []
"""The collectives that have not ended, each with the CUDA tensors whose memory gloo is using."""
_bound_devices: list[Any] = []
"""The devices to which the script has asked to bind a process group. A group of gloo cannot be bound to one."""


def put_gloo_behind_nccl(note: Callable[[str], None]) -> Any:
    """Make every process group that would use NCCL use gloo. Return the library that holds the kernels."""
    library, kernel = torch.library.Library("c10d", "IMPL"), torch._disable_dynamo(_run_with_gloo)
    for operator in operators_in("c10d"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CUDA"):
            library.impl(operator, partial(kernel, operator), "CUDA")
    c10d._new_process_group_helper = _with_gloo(c10d._new_process_group_helper, note)
    if hasattr(c10d, "split_group"):
        c10d.split_group = dist.split_group = _stopping_without_nccl(c10d.split_group)
    for name, position in {"allreduce": 0, "_reduce_scatter_base": 1, "reduce_scatter_single": 1}.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _with_average(getattr(dist.ProcessGroup, name), position))
    synchronize = torch._C._cuda_synchronize

    def wait_and_synchronize() -> None:
        """Wait for the collectives too, as a GPU does. A script may rely on that in place of `wait`."""
        while _in_flight:
            _in_flight[0][0].wait()
            del _in_flight[0]
        synchronize()

    torch._C._cuda_synchronize = wait_and_synchronize
    return library


def _with_gloo(new_group: Callable[..., Any], note: Callable[[str], None]) -> Callable[..., Any]:
    """Wrap the function that creates all process groups. A group still tells the backend that was asked for."""

    @wraps(new_group)
    def new_gloo_group(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(new_group).bind(*arguments, **keywords)
        requested = call.arguments["backend"]
        if "nccl" not in requested and requested != dist.Backend.UNDEFINED:
            return new_group(*arguments, **keywords)
        note("gloo stood in for NCCL")
        if call.arguments.get("device_id") is not None:
            note("`device_id` was ignored, so groups were made with `new_group` and not split from their parent")
            _bound_devices.append(call.arguments["device_id"])
        call.arguments |= {name: None for name in _NCCL_OPTIONS if name in call.arguments}
        call.arguments["backend"] = dist.Backend("gloo")
        group, store = new_group(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (requested, c10d._world.pg_map[group][1])
        return group, store

    return new_gloo_group


def _stopping_without_nccl(split_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `split_group`, which refuses a group whose `device_id` was ignored. That is not the fault of the script."""

    @wraps(split_group)
    def split(*arguments: Any, **keywords: Any) -> Any:
        try:
            return split_group(*arguments, **keywords)
        except RuntimeError:
            if _bound_devices:
                stop_rank("split_group needs the communicators of NCCL itself, so this needs a real GPU")
            raise

    return split


def _with_average(method: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Wrap a reduction so that it can average CUDA tensors, which gloo cannot. `position` is that of its input."""

    def reduce(group: Any, *arguments: Any, **keywords: Any) -> Any:
        options, inputs = arguments[-1], arguments[position] if len(arguments) > position else None
        tensor = inputs[0] if isinstance(inputs, list) else inputs
        averages = hasattr(options, "reduceOp") and options.reduceOp == dist.ReduceOp.AVG
        if not (averages and isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.is_floating_point()):
            return method(group, *arguments, **keywords)
        options.reduceOp = dist.ReduceOp.SUM
        if position:
            return method(group, arguments[0], tensor.detach() / group.size(), options, **keywords)
        tensor.data.div_(group.size())
        return method(group, *arguments, **keywords)

    return reduce


def _run_with_gloo(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run a collective on the bytes of its CUDA tensors. The dispatcher calls this in place of the CUDA kernel."""
    with plain_dispatch():
        aliases = HostAliases()
        result = operator(*map(aliases.for_cpu, arguments), **keywords)
        _in_flight[:] = [entry for entry in _in_flight if not entry[0].is_completed()]
        if (work := work_in(result)) is not None:
            _in_flight.append((work, aliases))
        return aliases.for_gpu(result)
