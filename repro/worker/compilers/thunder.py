"""Thunder, through `thunder.jit` or as a torch.compile backend (ThunderFX)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from repro.contract.files import write_text
from repro.contract.job import DEFAULT_EXECUTORS, Job
from repro.worker import compat
from repro.worker.compilers.compiler import Compiler, Executors
from repro.worker.compilers.inductor import DYNAMO_CACHE_SIZE

_OPTIONAL_DEFAULTS = ("cudnn", "nvfuser")
"""Default executors that Thunder drops without a word where their packages are absent."""


class _Thunder(Compiler):
    runs_hooks = False

    def __init__(self, job: Job) -> None:
        import thunder

        super().__init__(job)
        installed = {str(executor.name): executor for executor in thunder.get_all_executors()}
        defaults = [str(executor.name) for executor in thunder.get_default_executors()]
        names: list[str] = []
        for name in self.spec.executors:
            names += [*defaults, *_OPTIONAL_DEFAULTS] if name == DEFAULT_EXECUTORS else [name]
        names = list(dict.fromkeys(names))
        self._executors = [installed[name] for name in names if name in installed]
        self.missing = [name for name in names if name not in installed]

    def _functions(self, module: torch.nn.Module) -> list[Any]:
        raise NotImplementedError

    def _traces(self, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
        import thunder

        for index, function in enumerate(self._functions(module)):
            if thunder.compile_stats(function).last_traces:
                yield f"{index}-forward", thunder.last_traces(function)[-1]
            if thunder.compile_stats(function).last_backward_traces:
                yield f"{index}-backward", thunder.last_backward_traces(function)[-1]

    def executors(self, module: torch.nn.Module) -> Executors:
        symbols = [bound.sym for _, trace in self._traces(module) for bound in trace.bound_symbols]
        used = [str(symbol.executor.name) for symbol in symbols if symbol.executor is not None]
        return Executors(sorted(set(used) - {"python"}), used.count("nvfuser"))

    def dump_traces(self, module: torch.nn.Module, folder: Path) -> None:
        for name, trace in self._traces(module):
            write_text(folder / f"{name}.txt", f"{trace}\n")


class ThunderJit(_Thunder):
    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        import thunder

        options = {"enable_saved_for_backward_recomputation": True} if self.spec.recompute_saved else {}
        return thunder.jit(module, executors=self._executors, **options)

    def parameter(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        return module.get_parameter(path)

    def buffer(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        return compat.thunder_buffer(module, path)

    def _functions(self, module: torch.nn.Module) -> list[Any]:
        return [module]


class ThunderFx(_Thunder):
    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        torch._dynamo.config.cache_size_limit = DYNAMO_CACHE_SIZE
        self._backend = compat.thunderfx_backend()(executors=self._executors)
        return torch._dynamo.optimize(backend=self._backend)(module)  # Lightning patches torch.compile.

    def _functions(self, module: torch.nn.Module) -> list[Any]:
        return compat.thunderfx_functions(self._backend)
