"""torch.compile with its default backend."""

from __future__ import annotations

import torch

from repro.worker.compilers.compiler import Compiler, Executors

DYNAMO_CACHE_SIZE = 64
"""FSDP's hooks break the graph at every block; past its default of 8 graphs, Dynamo falls back to eager."""


class Inductor(Compiler):
    runs_hooks = False

    def compile(self, module: torch.nn.Module) -> torch.nn.Module:
        torch._dynamo.config.cache_size_limit = DYNAMO_CACHE_SIZE
        return torch.compile(module)

    def executors(self, module: torch.nn.Module) -> Executors:
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        return Executors(["inductor"] if compiled else [])
