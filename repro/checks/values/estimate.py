"""A tensor's relative error: known exactly, or between two figures where only a sample and sketches were recorded."""

import math
from dataclasses import dataclass

import numpy as np

from repro.checks.sketched import MARGIN
from repro.checks.tensors import Values, norm

_SPARED = 4
"""So many of a sample's largest differences may have been drawn by chance, and each would count for thousands."""


@dataclass(frozen=True)
class Estimate:
    least: float
    """Enough to convict on."""
    likely: float
    most: float
    """Enough to acquit on."""

    @classmethod
    def exactly(cls, error: float) -> "Estimate":
        return cls(error, error, error)

    @classmethod
    def of_distances(cls, scale: float, *distances: float) -> "Estimate":
        return cls(*((each / scale if scale else math.inf) if each > 0 else 0.0 for each in distances))


def worst(estimates: list[Estimate]) -> Estimate:
    return Estimate(*(max(getattr(each, name) for each in estimates) for name in ("least", "likely", "most")))


def from_both(
    difference: Values, slack: Values | float, stride: int, distance: float, all_slack: float, scale: float
) -> Estimate:
    """`difference` and `slack` are the sample's. `distance`, by the sketches, and `all_slack` are over all elements."""
    excess, spread = np.sort(np.maximum(np.abs(difference) - slack, 0)), math.sqrt(stride)
    ceiling = max(distance * MARGIN, norm(excess))
    if not all_slack:  # Only a slack, which no sketch can hold, makes the sample needed.
        least = max(norm(excess), distance / MARGIN)
        return Estimate.of_distances(scale, least, max(least, distance), ceiling)
    least = max(norm(excess), min(norm(excess[:-_SPARED]) * spread, ceiling), distance / MARGIN - all_slack)
    # What the sketch sees and the sample does not account for lies elsewhere, and may all be past its slack.
    unseen = math.sqrt(max(0, distance**2 - (MARGIN * norm(difference) * spread) ** 2))
    likely = max(least, min(math.hypot(norm(excess) * spread, unseen), ceiling))
    return Estimate.of_distances(scale, least, likely, likely)
