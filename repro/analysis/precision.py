"""The figures behind every limit that a case does not state. docs/tolerances.md has the measurements."""

from dataclasses import dataclass

MULTIPLE = 4
"""A variant may differ from the reference by this many times the reference's own error."""


@dataclass(frozen=True)
class Bounds:
    """Relative errors."""

    floor: float
    """The least that the reference's error is taken to be: it may be small by luck."""
    cap: float
    """The most that rounding explains."""
    default: float
    """The limit itself, where there is no calibration."""


BOUNDS = {
    "bfloat16": {
        "gradients": Bounds(2**-8, 0.2, 0.05),
        "loss": Bounds(1e-4, 0.02, 2e-3),
        "weights": Bounds(0.02, 0.2, 0.1),
    },
    "float16": {
        "gradients": Bounds(2**-10, 0.05, 0.02),
        "loss": Bounds(3e-5, 5e-3, 1e-3),
        "weights": Bounds(0.01, 0.2, 0.1),
    },
    "float32": {
        "gradients": Bounds(2e-6, 1e-3, 1e-4),
        "loss": Bounds(5e-7, 1e-4, 1e-5),
        "weights": Bounds(1e-4, 0.01, 1e-3),
    },
}


def coarsest(device: str, *dtypes: str | None) -> str:
    """The row of `BOUNDS`. On a GPU float32 multiplies in TF32, which has the digits of float16."""
    known = [each for each in BOUNDS if each in dtypes] or ["float32"]
    return "float16" if known[0] == "float32" and device != "cpu" else known[0]
