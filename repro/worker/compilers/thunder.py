"""Compiles with Thunder, either through `thunder.jit` or as a `torch.compile` backend (ThunderFX)."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from repro.protocol.io import write_text
from repro.protocol.job import DEFAULT_EXECUTORS, Job
from repro.worker import compat
from repro.worker.compilers.base import Compiler
from repro.worker.memory.attribution import TensorOrigin, TraceOutput
from repro.worker.models.base import dtype_name
from repro.worker.rank_log import Unsupported

_CALL_TORCH = ("torch", "sdpa", "python")
"""How the names of the executors begin that launch no kernel of their own. Only they can compute in a rehearsal."""
_OPTIONAL_DEFAULTS = ("cudnn", "nvfuser")
"""The default executors that Thunder silently drops if their packages are not installed."""
_PLUMBING = ("broadcast_in_dim", "convert_element_type", "reshape", "slice_prim", "squeeze", "transpose")
"""The operations that nearly every fused region has, and that therefore do not help to describe one."""


class _ThunderCompiler(Compiler):
    """What both ways of using Thunder share: choosing the executors and reading the traces."""

    runs_hooks = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if error := compat.import_thunder():
            self.notes.append(f"the installed Transformer Engine cannot be imported, so the worker hid it ({error})")
        import thunder

        self._options = {compat.RECOMPUTE_OPTION: True} if self.config.recompute_saved else {}
        if self._options and not self.wraps_checkpoints and not compat.thunder_has_recompute_option():
            self._checkpoint_with_wrappers()
        installed = {str(executor.name): executor for executor in thunder.get_all_executors()}
        defaults = [str(executor.name) for executor in thunder.get_default_executors()]
        defaults += [name for name in _OPTIONAL_DEFAULTS if name not in (*defaults, *self.config.executors)]
        # As in the benchmark, an executor may be listed twice. It then fuses twice, which changes what is saved.
        names: list[str] = []
        for name in self.config.executors:
            names += defaults if name == DEFAULT_EXECUTORS else [name]
        self.given_executors = [name for name in names if name in installed]
        self.missing_executors = [name for name in dict.fromkeys(names) if name not in installed]
        usable = [name for name in self.given_executors if not job.rehearses or name.startswith(_CALL_TORCH)]
        self._executors = [installed[name] for name in usable]

    def _checkpoint_with_wrappers(self) -> None:
        """Replace the recomputation option, since a Thunder that ignores it would silently keep every activation."""
        if not compat.thunder_traces_checkpoints():
            raise Unsupported("checkpoint_activations: this Thunder has no way to recompute activations")
        self.wraps_checkpoints, self._options = True, {}
        self.notes.append("this Thunder has no recomputation option, so PyTorch's checkpoint wrapper was used")

    def _jitted_functions(self, module: torch.nn.Module) -> list[Any]:
        """Return the objects that `thunder.jit` made for the compiled module."""
        raise NotImplementedError

    def _traces(self, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
        """Yield a name and the final trace for each forward and backward that has run."""
        import thunder

        for index, function in enumerate(self._jitted_functions(module)):
            if thunder.compile_stats(function).last_traces:
                yield f"{index}-forward", thunder.last_traces(function)[-1]
            if thunder.compile_stats(function).last_backward_traces:
                yield f"{index}-backward", thunder.last_backward_traces(function)[-1]

    def executors_used(self, module: torch.nn.Module) -> tuple[list[str], int]:
        symbols = [bound.sym for _, trace in self._traces(module) for bound in trace.bound_symbols]
        used = [str(symbol.executor.name) for symbol in symbols if symbol.executor is not None]
        return sorted(set(used) - {"python"}), used.count("nvfuser")

    def trace_outputs(self, module: torch.nn.Module) -> list[TraceOutput]:
        calls = [call for _, trace in self._traces(module) for call in trace.bound_symbols if call.sym.executor]
        return [output for call in calls for output in _outputs_of(call)]

    def dump_traces(self, module: torch.nn.Module, folder: Path) -> None:
        for name, trace in self._traces(module):
            write_text(folder / f"{name}.txt", f"{trace}\n")


def _outputs_of(call: Any) -> Iterator[TraceOutput]:
    """Yield the tensors of static shape that one call in a trace returns."""
    from thunder.core.dtypes import to_torch_dtype
    from thunder.core.proxies import TensorProxy

    made_by = f"the operation {call.sym.name}"
    if call.sym.is_fusion:  # The region's number is dropped, so that the same region of every layer has one name.
        names = list(dict.fromkeys(str(part.sym.name) for part in call.subsymbols))
        operations = [name for name in names if name not in _PLUMBING] or names
        made_by = f"the region {re.sub(r'[0-9]+$', '', call.sym.name)} ({', '.join(operations)})"
    for tensor in call.flat_proxy_outs:
        if isinstance(tensor, TensorProxy) and all(isinstance(size, int) for size in tensor.shape):
            shape, dtype = tuple(map(int, tensor.shape)), to_torch_dtype(tensor.dtype)
            origin = TensorOrigin(shape, dtype_name(dtype), made_by, str(call.sym.executor.name))
            yield TraceOutput(str(call.sym.name), tensor.name, math.prod(shape) * dtype.itemsize, origin)


class ThunderJit(_ThunderCompiler):
    """`thunder.jit` applied to the whole model. It keeps its own copies of the parameters that it shards."""

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        import thunder

        return thunder.jit(module, executors=self._executors, **self._options)

    def parameter(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        return module.get_parameter(path)

    def buffer(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        return compat.thunder_buffer(module, path)

    def _jitted_functions(self, module: torch.nn.Module) -> list[Any]:
        return [module]


class ThunderFx(_ThunderCompiler):
    """Dynamo with Thunder as its backend, which jits each captured graph."""

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        self._prepare_dynamo()
        self._backend = compat.thunderfx_backend()(executors=self._executors, **self._options)
        return torch._dynamo.optimize(backend=self._backend)(module)  # Lightning patches torch.compile.

    def _jitted_functions(self, module: torch.nn.Module) -> list[Any]:
        return compat.thunderfx_functions(self._backend)
