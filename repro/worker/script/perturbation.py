"""Moves a script's initial weights by one rounding step. How far its training then strays is its noise."""

import zlib

import torch

from repro.worker.capture.sketch import signs_of
from repro.worker.models.base import LocalShard
from repro.worker.script.parameters import WatchedParameter


class Perturbation:
    """Moves each trainable parameter once, by the spacing of a dtype, and remembers by how much."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype = dtype
        self._moved: dict[tuple[int, int], torch.Tensor] = {}

    def apply(self, parameters: list[WatchedParameter]) -> None:
        """Move every element up or down, alike on all replicas. Zeros stay, since no rounding moves them."""
        for parameter in parameters:
            spec, owner = parameter.spec, parameter.owner
            if _key(parameter) in self._moved or not owner.requires_grad:
                continue
            before = parameter.elements().to(torch.float64, copy=True)
            first = (zlib.crc32(spec.name.encode()) << 30) + spec.indices.start
            spacing = torch.finfo(getattr(torch, str(self._dtype))).eps * 2 ** before.abs().log2().floor()
            after = (before + spacing * signs_of(torch, first, len(before), before.device)).to(owner.dtype)
            if parameter.part:
                owner.data.view(-1)[parameter.part] = after
            elif spec.layout == "whole":  # It need not be contiguous.
                owner.data.copy_(after.view(spec.shape))
            else:
                LocalShard(spec, owner).overwrite(after)
            self._moved[_key(parameter)] = (after - before).float()

    def undone(self, parameter: WatchedParameter) -> torch.Tensor:
        """Return a parameter's elements without what was added, so that only their effect on training is recorded."""
        moved = self._moved.get(_key(parameter))
        return parameter.elements() if moved is None else parameter.elements() - moved


def _key(parameter: WatchedParameter) -> tuple[int, int]:
    return id(parameter.owner), parameter.part.start if parameter.part and parameter.spec.indices else -1
