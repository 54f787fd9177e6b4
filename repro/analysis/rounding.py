"""Tells whether the difference that a script's own comparison found is no more than rounding."""

from dataclasses import dataclass
from typing import Literal

from repro.protocol.records import FailedComparison

_NOISE = {"float64": 64 * 2.0**-52, "float32": 64 * 2.0**-23, "float16": 4 * 2.0**-10, "bfloat16": 2 * 2.0**-7}
"""The relative difference that another order of summation explains, as a multiple of each dtype's epsilon.

The 16-bit dtypes get less, because their sums are taken in float32 and rounded once.
"""


@dataclass(frozen=True)
class Assessment:
    """What a reproduced failure amounts to, where that is less than a defect."""

    kind: Literal["rounding"]
    """`rounding` means that the script's own comparison fails by no more than the noise of its dtype."""
    summary: str
    """The assessment in words, with both sides of the comparison. The wording may change between releases."""


def is_rounding(comparison: FailedComparison) -> bool:
    """Return whether the difference is within the noise of the dtype. A difference that is not finite never is."""
    return 0 < comparison.relative_difference <= _NOISE.get(comparison.dtype, 0)


def describe_difference(comparison: FailedComparison) -> str:
    """Return a clause with the largest difference, its two values, and how it compares with the dtype's noise."""
    first, second = comparison.values
    text = f"the two sides differ by at most {comparison.largest_difference:.2g} ({first:.9g} and {second:.9g})"
    if comparison.dtype not in _NOISE:
        return text
    relative = f"{comparison.relative_difference:.2g} of an element plus a typical one"
    return f"{text}, and by at most {relative}; rounding in {comparison.dtype} explains {_NOISE[comparison.dtype]:.2g}"
