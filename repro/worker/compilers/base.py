"""Defines `Compiler`, which is also eager PyTorch, and `torch.compile` with its default backend."""

from pathlib import Path

import torch

from repro.protocol.job import Job
from repro.worker import compat
from repro.worker.memory.attribution import TraceOutput

DYNAMO_CACHE_SIZE = 64
"""The number of times that Dynamo may compile one function where the benchmark raises its default of 8."""
_FELL_BACK = "Dynamo reached its limit of recompilations, so a part of the model ran in eager mode"


class Compiler:
    """One way to compile a model. The base class leaves the model in eager mode."""

    runs_hooks = True
    """Whether a forward hook can be added to a module without changing the program that runs."""

    def __init__(self, job: Job) -> None:
        self.config = job.compiler
        self.notes: list[str] = []
        """Notes for the report on where the run differs from what the job describes. Training may add to them."""
        self.wraps_checkpoints = job.training.checkpoint_activations
        """Whether each block is to get PyTorch's checkpoint wrapper before the model is compiled."""
        self.missing_executors: list[str] = []
        """The Thunder executors that the job asks for and that are not installed."""
        self.given_executors: list[str] = []
        """The other executors that it asks for, in order, with `default` expanded."""

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the module to train."""
        return module

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the module whose state a user would export. Dynamo's wrapper adds its own name to every key."""
        return module._orig_mod if self.config.kind in ("inductor", "thunder_fx") else module

    def parameter(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        """Return the parameter that the compiled `module` really trains in place of the model's `original`."""
        return original

    def buffer(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        """Return the buffer that the compiled `module` really uses in place of the model's `original`."""
        return original

    def executors_used(self, module: torch.nn.Module) -> tuple[list[str], int]:
        """Return the names of the executors that have run so far, and the number of nvFuser regions."""
        return [], 0

    def trace_outputs(self, module: torch.nn.Module) -> list[TraceOutput]:
        """Return the tensors that the calls in the compiler's traces produce, if it has traces."""
        return []

    def dump_traces(self, module: torch.nn.Module, folder: Path) -> None:
        """Write the programs that ran, if this compiler has any to show."""

    def _prepare_dynamo(self) -> None:
        """Raise Dynamo's cache size if the job says so, and add a note if Dynamo ever gives up at its limit."""
        if self.config.raises_cache_size:
            torch._dynamo.config.cache_size_limit = DYNAMO_CACHE_SIZE
        compat.on_dynamo_limit(self._note_fallback)

    def _note_fallback(self) -> None:
        if _FELL_BACK not in self.notes:
            self.notes.append(_FELL_BACK)


class Inductor(Compiler):
    """`torch.compile` with its default backend."""

    runs_hooks = False

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        self._prepare_dynamo()
        return torch.compile(module)

    def executors_used(self, module: torch.nn.Module) -> tuple[list[str], int]:
        has_compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        return ["inductor"] if has_compiled else [], 0
