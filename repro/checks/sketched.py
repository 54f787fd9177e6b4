"""What sketches say about all the elements of a tensor of which only a sample was recorded."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from repro.contract.records import Totals

MARGIN = 1.25
"""A sketch's length has a standard deviation of 4.5% of the tensor's. This factor is over four of them."""


@dataclass(frozen=True)
class Sketched:
    """One copy of a tensor."""

    totals: Totals
    rows: NDArray[np.float64]
    """The sketch of its values, and at the end that of its update."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.totals.squares)

    @property
    def length(self) -> float:
        return math.sqrt(self.totals.squares)

    def minus(self, other: "Sketched") -> NDArray[np.float64]:
        """Exactly 0 for equal tensors, in whatever order their shards were added."""
        difference: NDArray[np.float64] = self.rows[0] - other.rows[0]
        return np.zeros_like(difference) if self.totals.checksum == other.totals.checksum else difference

    def distance(self, other: "Sketched") -> float:
        return float(np.linalg.norm(self.minus(other)))
