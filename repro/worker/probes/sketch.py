"""Sums over a run of a tensor's elements, keyed by their logical indices, so that shards add up to the whole.

The sketch puts element `i`, with a sign drawn from `i`, into bucket `i % BUCKETS`. That is linear and keeps
Euclidean length, so the distance between two sketches estimates the distance between the two tensors.
`xp` is torch, or NumPy: the arithmetic is the same.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, SMALL_GRADIENT, Totals

CHUNK = 1 << 22
_REMEMBERED = 1 << 16
_MULTIPLIERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)
"""SplitMix64's, as signed numbers. Products wrap."""


@dataclass(frozen=True)
class Trained:
    """What training did to the same elements."""

    start: Any
    mean_squares: Any
    """AdamW's running mean of each squared gradient; None where it has none."""
    tensor_mean: float
    """The mean of `mean_squares` over the whole tensor."""


@dataclass(frozen=True)
class Sums:
    totals: Totals
    sketches: NDArray[np.float64]
    """A row for the values, and one for the update where there is one."""

    def __add__(self, other: Sums) -> Sums:
        checksum, *rest = (a + b for a, b in zip(astuple(self.totals), astuple(other.totals), strict=True))
        return Sums(Totals(checksum % 2**64, *rest), self.sketches + other.sketches)


def sums_of(xp: Any, values: Any, offset: int, trained: Trained | None = None) -> Sums:
    """`values` is flat, and its first element has the logical index `offset`."""
    sums = Sums(Totals(0, 0.0), np.zeros((2 if trained else 1, BUCKETS)))
    for begin in range(0, len(values), CHUNK):
        part = slice(begin, begin + CHUNK)
        single = xp.asarray(values[part], dtype=xp.float32) + 0.0  # The sum makes -0.0 into 0.0.
        hashed = _hash(xp.arange(offset + begin, offset + begin + len(single), dtype=xp.int64, device=single.device))
        checksum = int((xp.asarray(single.view(xp.int32), dtype=xp.int64) * (hashed | 1)).sum()) % 2**64
        rows = [xp.asarray(single, dtype=xp.float64)]
        squares = [rows[0]]
        if trained:
            weight, moved = _weights(xp, trained, part)
            rows.append((rows[0] - xp.asarray(trained.start[part], device=single.device)) * weight)
            squares += [rows[1], rows[0] * weight * moved]
        signs = (hashed >> 63) * 2 + 1
        sketches = np.array([_fold(xp, row * signs, offset + begin) for row in rows])
        sums += Sums(Totals(checksum, *(float((each * each).sum()) for each in squares)), sketches)
    return sums


def sketch_of(xp: Any, values: Any, offset: int) -> NDArray[np.float64]:
    """The first row of `sums_of` alone, cheap enough for every step."""
    sketch = np.zeros(BUCKETS)
    for begin in range(0, len(values), CHUNK):
        part = xp.asarray(values[begin : begin + CHUNK], dtype=xp.float64)
        signs = (_remembered_signs if len(part) <= _REMEMBERED else _signs)(xp, offset + begin, len(part), part.device)
        sketch += _fold(xp, part * signs, offset + begin)
    return sketch


def _signs(xp: Any, first: int, count: int, device: Any) -> Any:
    hashed = _hash(xp.arange(first, first + count, dtype=xp.int64, device=device))
    return xp.asarray((hashed >> 63) * 2 + 1, dtype=xp.int8)


_remembered_signs = lru_cache(1024)(_signs)


def _hash(index: Any) -> Any:
    hashed = (index + 1) * _MULTIPLIERS[0]
    for shift, multiplier in zip((30, 27), _MULTIPLIERS[1:], strict=True):
        hashed = (hashed ^ ((hashed >> shift) & ((1 << 64 - shift) - 1))) * multiplier
    return hashed


def _fold(xp: Any, signed: Any, first: int) -> Any:
    lead = first % BUCKETS
    padded = xp.zeros(-(-(lead + len(signed)) // BUCKETS) * BUCKETS, dtype=xp.float64, device=signed.device)
    padded[lead : lead + len(signed)] = signed
    return padded.reshape(-1, BUCKETS).sum(0).tolist()


def _weights(xp: Any, trained: Trained, part: slice) -> tuple[Any, Any]:
    """How much each element counts, as in `weights`, and whether it ever had a gradient."""
    if trained.mean_squares is None or not 0 < trained.tensor_mean < np.inf:
        return 1.0, 1.0
    share = xp.asarray(trained.mean_squares[part], dtype=xp.float64) / (SMALL_GRADIENT**2 * trained.tensor_mean)
    return share.clip(0, 1) + (share == 0), share > 0
