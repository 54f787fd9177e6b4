"""Makes the virtual GPU compute real values, so that a CUDA script runs unchanged.

Device memory is host memory, so each CUDA kernel of torch is replaced by the CPU's, run on the same bytes. Tensors
still say `cuda`, and torch's own Python takes its CUDA branches. A kernel that nothing replaces ends the launch.
"""

import ctypes
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch

from repro.protocol import records
from repro.protocol.io import append_json
from repro.worker.operators import operators_in
from repro.worker.script.after_import import after_import
from repro.worker.virtual_gpu.cpu_kernels import run_on_cpu
from repro.worker.virtual_gpu.nccl import put_gloo_behind_nccl
from repro.worker.virtual_gpu.process import stop_rank

_NAMESPACES = ("aten", "fsdp")
"""Where torch keeps the operators that training uses. Later releases give FSDP2 CUDA kernels of its own."""
_KEPT = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_pin_memory", "is_pinned"}
_KEPT |= {"_efficientzerotensor"}
"""The operators that only manage memory, and so keep their CUDA kernels."""
_COMPOSITE = {"copy_", "convolution", "convolution_backward"}
"""The operators that have no CUDA kernel of their own, but reach one without passing the dispatcher again."""
_libraries: list[Any] = []
"""A registration lasts only as long as its library."""


def compute_on_cpu(rank_folder: Path) -> None:
    """Replace the CUDA kernels, NCCL and Inductor in this process, which has just imported torch."""
    if not hasattr(ctypes.CDLL(None), "virtual_gpu_knows"):  # Going on could use a real GPU in its place.
        stop_rank("the virtual GPU could not be loaded; the cache may be on a disk that is mounted noexec")
    note = cache(partial(append_json, rank_folder / records.STAND_INS))
    kernel = torch._disable_dynamo(run_on_cpu)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        for namespace in _NAMESPACES:
            _libraries.append(library := torch.library.Library(namespace, "IMPL"))
            for operator in filter(_computes_on_gpu, operators_in(namespace)):
                library.impl(operator, partial(kernel, operator), "CUDA")
        _libraries.append(put_gloo_behind_nccl(note))
    # These libraries have operators of their own, which the CPU lacks. Without them torch uses its general ones.
    torch._C._set_cudnn_enabled(False)
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    note("the CPU's kernels stood in for those of CUDA, cuBLAS and cuDNN, and drew other random numbers than a GPU")
    after_import("torch._inductor.compile_fx", partial(_replace_inductor, note))


def _computes_on_gpu(operator: Any) -> bool:
    name = operator._schema.name.removeprefix("aten::")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CUDA")
    return operator.name().removeprefix("aten::") in _COMPOSITE or (
        has_kernel and name not in _KEPT and not operator.is_view
    )


def _replace_inductor(note: Callable[[str], None], module: Any) -> None:
    """Run graphs with CUDA tensors through AOTAutograd alone, since the Triton kernels of Inductor cannot compute."""
    compile_fx = module.compile_fx

    @wraps(compile_fx)
    def compile_without_triton(graph: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if not any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
            return compile_fx(graph, inputs, *arguments, **keywords)
        if not module.graph_returns_tuple(graph):  # AOTAutograd refuses such a graph, which Inductor accepts.
            return module.make_graph_return_tuple(graph, inputs, compile_without_triton)
        note("the backend aot_eager stood in for Inductor, whose GPU kernels cannot compute here")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module.compile_fx = compile_without_triton
