"""Finds the first NaN or infinity in the buffers and in the optimizer's state, which the history does not hold."""

import math
from collections.abc import Mapping

import torch

from repro.protocol.records import NonfiniteState


class FiniteWatch:
    """Remembers the first such tensor. Minus infinity in a buffer is left alone, since masks hold it."""

    def __init__(self) -> None:
        self.tensor_count: int | None = None
        self.first_nonfinite: NonfiniteState | None = None
        self._exempt: set[str] = set()

    def exempt_nonfinite(self, buffers: Mapping[str, torch.Tensor]) -> None:
        """Leave alone the buffers that are not finite from the start."""
        self._exempt = {name for name, is_sound in _soundness(buffers).items() if not is_sound}

    def look(
        self, step: int, buffers: Mapping[str, torch.Tensor], states: Mapping[tuple[str, str], torch.Tensor]
    ) -> None:
        """Look at the buffers by name, and at the optimizer's tensors by their parameter's name and their key."""
        watched = {name: is_sound for name, is_sound in _soundness(buffers).items() if name not in self._exempt}
        sound = {NonfiniteState(step, name, None): is_sound for name, is_sound in watched.items()}
        sound |= {NonfiniteState(step, *place): _is_finite(tensor) for place, tensor in states.items()}
        self.tensor_count = len(sound)
        self.first_nonfinite = self.first_nonfinite or next((state for state in sound if not sound[state]), None)


def _is_finite(tensor: torch.Tensor) -> bool:
    """Return whether every element is finite. A finite sum proves that, in a twentieth of the time."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _soundness(buffers: Mapping[str, torch.Tensor]) -> dict[str, bool]:
    """Return, for each floating-point buffer by name, whether it is free of NaN and of plus infinity."""
    floating = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
    return {name: bool((buffer.double() < math.inf).all()) for name, buffer in floating.items()}
