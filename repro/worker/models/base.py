"""What a model with its data and its loss provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from repro.protocol.job import Job
from repro.protocol.records import ShardSpec


@dataclass(frozen=True)
class Batch:
    data: Any
    digests: list[str]
    """One for each sample."""


class Task(ABC):
    blocks: tuple[type, ...] = ()
    """The classes that FSDP makes units of, and whose activations are checkpointed."""
    package: str
    """Where the model's own classes come from."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.loss_dtype = "float32"
        self.draws_random = False

    @abstractmethod
    def build(self, device: torch.device) -> torch.nn.Module: ...

    @abstractmethod
    def batch(self, step: int, index: int) -> Batch:
        """Micro-batch `index` of the step's global batch, however ranks and micro-steps divide that."""

    @abstractmethod
    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor: ...

    def outer_units(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """What FSDP2 may make units of besides the blocks."""
        return []

    def initialize(self, model: torch.nn.Module) -> None:
        """Fill in a model that was moved off the meta device empty."""
        raise NotImplementedError

    def share_start(self, model: torch.nn.Module) -> None:
        """For a shared start, before any wrapper has seen the model."""
        return

    def load_start(self, model: torch.nn.Module, parameters: Held, buffers: Held) -> None:
        """For a shared start, before each pass."""
        return


Held = list[tuple[ShardSpec, torch.Tensor]]
"""This rank's pieces, each with its storage."""
