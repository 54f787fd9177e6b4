"""The model under test, and where its logical tensors lie on this rank."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from repro.contract.records import Piece, sample_stride
from repro.worker.compilers import Compiler
from repro.worker.model import GPT
from repro.worker.sharding import Placement, Scheme

_WRAPPER_NAMES = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")


@dataclass(frozen=True)
class Held:
    """A parameter or buffer as this rank holds it."""

    piece: Piece
    tensor: torch.Tensor


@dataclass(frozen=True)
class Subject:
    module: torch.nn.Module
    """What training calls: the model inside all of its wrappers."""
    model: GPT
    shapes: dict[str, tuple[int, ...]]
    """The shape of each parameter and buffer before any wrapper saw it."""
    scheme: Scheme
    compiler: Compiler
    device: torch.device
    sample_limit: int

    def parameters(self) -> Iterator[Held]:
        """Every parameter; a tied one comes under each of its names."""
        for path, parameter in self.model.named_parameters(remove_duplicate=False):
            tensor = self.compiler.parameter(self.module, path, parameter)
            yield self._held(path, tensor, self.scheme.place(tensor))

    def buffers(self) -> Iterator[Held]:
        for path, buffer in self.model.named_buffers():
            yield self._held(path, self.compiler.buffer(self.module, path, buffer), self.scheme.whole())

    def _held(self, path: str, tensor: torch.Tensor, placement: Placement) -> Held:
        name = _WRAPPER_NAMES.sub("", path)
        local = local_part(tensor)
        shape = tuple(local.shape) if placement.layout == "whole" else self.shapes[name]
        elements = math.prod(shape)
        offset = min(placement.offset, elements)
        piece = Piece(
            name=name,
            shape=shape,
            dtype=str(tensor.dtype).removeprefix("torch."),
            layout=placement.layout,
            local_shape=tuple(local.shape),
            replica=placement.replica,
            offset=offset,
            count=min(local.numel(), elements - offset),
            stride=sample_stride(elements, self.sample_limit),
        )
        return Held(piece, tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's storage. DTensors are never gathered: that crashes over gloo with CUDA tensors."""
    detached = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached
