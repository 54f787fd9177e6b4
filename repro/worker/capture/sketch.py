"""Computes sums over a shard's elements that depend on their logical indices, so that shards add up to the whole.

The most important is the sketch. It adds element `i`, with a sign that is a hash of `i`, to bucket `i % BUCKETS`.
That is linear and approximately preserves the L2 norm, so the distance between two sketches estimates the distance
between the two tensors. The parameter `xp` is the module torch or NumPy, since the arithmetic is the same in both.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repro.protocol.records import BUCKETS, SMALL_GRADIENT, Totals

CHUNK = 1 << 22
"""The number of elements that are processed at once, which bounds the temporary memory."""
_CPU_CHUNK = 1 << 18
"""The chunk size on a CPU, which fits in its cache. The signs of chunks up to this size are kept: hashing is slow."""
_MULTIPLIERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)
"""The constants of the SplitMix64 hash, as signed integers. Products wrap around."""


@dataclass(frozen=True)
class UpdateState:
    """What is needed, besides a shard's final elements, to sketch the update that training made to them."""

    start: Any
    """The initial elements."""
    mean_squares: Any
    """Adam's running mean of each element's squared gradient, or None if the optimizer has none."""
    tensor_mean: float
    """The mean of `mean_squares` over the whole tensor."""


@dataclass(frozen=True)
class ShardStats:
    """The totals and the sketches of some elements of a tensor. Adding two gives those of the elements of both."""

    totals: Totals
    sketches: NDArray[np.float64]
    """One row for the values, and a second for the update if an `UpdateState` was given."""

    def __add__(self, other: ShardStats) -> ShardStats:
        checksum, *squares = map(sum, zip(astuple(self.totals), astuple(other.totals), strict=True))
        return ShardStats(Totals(checksum % 2**64, *squares), self.sketches + other.sketches)


def stats_of(xp: Any, values: Any, indices: range, update: UpdateState | None = None) -> ShardStats:
    """Return the totals and the sketches of flat `values` that have the given logical indices."""
    stats = ShardStats(Totals(0, 0.0), np.zeros((2 if update else 1, BUCKETS)))
    for begin in range(0, len(values), CHUNK):
        chunk, first = slice(begin, begin + CHUNK), indices[begin]
        as_float32 = xp.asarray(values[chunk], dtype=xp.float32) + 0.0  # The addition turns -0.0 into 0.0.
        hashed = _hashed_indices(xp, first, len(as_float32), as_float32.device)
        checksum = int((xp.asarray(as_float32.view(xp.int32), dtype=xp.int64) * (hashed | 1)).sum()) % 2**64
        exact = xp.asarray(as_float32, dtype=xp.float64)
        to_sketch, to_square = [exact], [exact]
        if update:
            weight, had_gradient = _update_weights(xp, update, chunk)
            change = (exact - xp.asarray(update.start[chunk], device=exact.device)) * weight
            to_sketch.append(change)
            to_square += [change, exact * weight * had_gradient]
        signs = (hashed >> 63) * 2 + 1
        sketches = np.array([_sum_into_buckets(xp, row * signs, first) for row in to_sketch])
        stats += ShardStats(Totals(checksum, *(float((row * row).sum()) for row in to_square)), sketches)
    return stats


def sketch_of(xp: Any, values: Any, indices: range) -> NDArray[np.float64]:
    """Return only the sketch of the values, which is cheap enough to compute at every step."""
    sketch, chunk = np.zeros(BUCKETS), _CPU_CHUNK if str(values.device) == "cpu" else CHUNK
    exact_dtype = xp.float64 if values.dtype == xp.float64 else xp.float32  # A change of sign does not round.
    for begin in range(0, len(values), chunk):
        exact, first = xp.asarray(values[begin : begin + chunk], dtype=exact_dtype), indices[begin]
        signs = (_cached_signs if len(exact) <= _CPU_CHUNK else signs_of)(xp, first, len(exact), exact.device)
        sketch += _sum_into_buckets(xp, exact * signs, first)
    return sketch


def signs_of(xp: Any, first: int, count: int, device: Any) -> Any:
    """Return 1 or -1 for each of `count` logical indices from `first`."""
    return xp.asarray((_hashed_indices(xp, first, count, device) >> 63) * 2 + 1, dtype=xp.int8)


_cached_signs = lru_cache(1024)(signs_of)


def _hashed_indices(xp: Any, first: int, count: int, device: Any) -> Any:
    """Return the SplitMix64 hashes of `count` indices from `first`. The mask makes each shift a logical one."""
    hashed = (xp.arange(first, first + count, dtype=xp.int64, device=device) + 1) * _MULTIPLIERS[0]
    for shift, multiplier in zip((30, 27), _MULTIPLIERS[1:], strict=True):
        hashed = (hashed ^ ((hashed >> shift) & ((1 << 64 - shift) - 1))) * multiplier
    return hashed


def _sum_into_buckets(xp: Any, signed: Any, first: int) -> Any:
    """Return the sum for each bucket of consecutive elements, the first of which has the index `first`."""
    lead = first % BUCKETS
    padded = xp.zeros(-(-(lead + len(signed)) // BUCKETS) * BUCKETS, dtype=xp.float64, device=signed.device)
    padded[lead : lead + len(signed)] = signed
    return padded.reshape(-1, BUCKETS).sum(0).tolist()


def _update_weights(xp: Any, update: UpdateState, chunk: slice) -> tuple[Any, Any]:
    """Return the weight of each element's update, and whether the element ever had a gradient.

    Adam amplifies the rounding noise in a small gradient, so such an element weighs less, as in the `weights` check.
    """
    if update.mean_squares is None or not 0 < update.tensor_mean < np.inf:
        return 1.0, 1.0
    ratio = xp.asarray(update.mean_squares[chunk], dtype=xp.float64) / (SMALL_GRADIENT**2 * update.tensor_mean)
    return ratio.clip(0, 1) + (ratio == 0), ratio > 0
