"""What a probe can say."""

from typing import Literal

Outcome = Literal["shows", "passes", "differs", "unknown"]
"""The bug shows; every invariant holds; it fails in another way; it could not be run or decided."""
