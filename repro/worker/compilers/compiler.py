"""What a compiler provides. Used as it is, it is eager PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from repro.protocol.job import Job
from repro.worker.memory.origins import TraceOutput


@dataclass(frozen=True)
class Executors:
    used: list[str]
    fusions: int = 0


class Compiler:
    runs_hooks = True
    """A module's hooks run as they are, and change nothing else."""

    def __init__(self, job: Job) -> None:
        self.spec = job.compiler
        self.missing: list[str] = []
        """Executors that were asked for and are not installed."""
        self.given: list[str] = []
        """The others, in order, with `default` spelt out."""

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        return module

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """What a user takes the state from: torch.compile's wrapper would put its own name before every key."""
        return module._orig_mod if self.spec.kind in ("inductor", "thunder_fx") else module

    def parameter(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        """The parameter that `module` really trains in place of the model's `original`."""
        return original

    def buffer(self, module: torch.nn.Module, path: str, original: torch.Tensor) -> torch.Tensor:
        return original

    def executors(self, module: torch.nn.Module) -> Executors:
        """What has run so far."""
        return Executors([])

    def outputs(self, module: torch.nn.Module) -> list[TraceOutput]:
        """Return the tensors that the calls in its traces make, if this compiler has traces."""
        return []

    def dump_traces(self, module: torch.nn.Module, folder: Path) -> None:
        """Write the programs that ran, if this compiler has any to show."""
