"""All that judging needs besides the records."""

from dataclasses import dataclass
from typing import Literal

from repro.case.invariants import Bug, Invariant, Reported, ScaleName
from repro.results.finding import Status
from repro.utils.text import label

StackMatch = Literal["exact", "approximate", "different"]

VALUES = "values"
RERUN = "rerun"
MEMORY = "memory"
"""The folders of a variant's launches. A launch at a reduced depth is in `memory-N-layers`."""
UNLIMITED = "memory-unlimited"
"""The folder of a launch that ran out of a virtual GPU's memory, run again with no limit."""


def shallow_launch(layers: int | str) -> str:
    return f"{MEMORY}-{layers}-layers"


@dataclass(frozen=True)
class VariantRef:
    """One variant in one cell."""

    cell: str | None
    variant: str
    launches: list[str]
    layers: int | None
    """Of the model at full size."""
    has_experts: bool

    @property
    def label(self) -> str:
        return label(self.cell, self.variant)


@dataclass(frozen=True)
class RunSpec:
    case: str
    scale: ScaleName
    stack_match: StackMatch
    units: list[VariantRef]
    """Cell by cell, each with its reference first."""
    invariants: list[Invariant]
    bug: Bug | None
    expected: Status
    gpu_memory: int | None
    reported: list[Reported]
    doubts: list[str]
    """Reasons why this run might pass though the bug is there."""
    needs_gpu: str
    """What to say where only a GPU could decide."""
    other_ranks: str | None = None
    """How the rank count departs from the report's, which makes its memory and time another matter."""
    other_gpu: str | None = None
    """How the GPU departs from the report's, which makes running out of memory another matter."""
