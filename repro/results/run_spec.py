"""Everything that the judge needs besides the records. `run.json` stores it under the key `question`."""

from dataclasses import dataclass
from typing import Literal

from repro.case.invariants import Bug, Claim, Invariant, Reported, ScaleName
from repro.registry.checks import CheckSpec
from repro.results.finding import Status
from repro.utils.text import label

StackMatch = Literal["exact", "approximate", "different"]
"""How closely the packages of a run match those that the case names."""

VALUES = "values"
"""The folder of the launch that records a variant's losses, gradients and weights."""
RERUN = "rerun"
"""The folder of the launch that repeats that training in fresh processes."""
FLOAT32 = "float32"
"""The folder of the launch that repeats that training in float32, where 16 bits were too coarse to decide."""
PERTURBED = "perturbed"
"""The folder of the launch that repeats a script from weights that were moved by one rounding step."""
SAVED, RESUMED = "saved", "resumed"
"""The folders of the launch that trains up to a checkpoint, and of the one that goes on from it."""
MEMORY = "memory"
"""The folder of the launch that measures memory and time at the model's full depth."""
UNLIMITED = "memory-unlimited"
"""The folder of the launch that repeats it with no memory limit, after it ran out of a virtual GPU's memory."""


def shallow_launch(layers: int | str) -> str:
    """Return the folder of the launch that measures memory with the model reduced to that many layers."""
    return f"{MEMORY}-{layers}-layers"


@dataclass(frozen=True)
class VariantRef:
    """One variant in one cell of the matrix."""

    cell: str | None
    variant: str
    launches: list[str]
    """The folders of the launches that were planned for it."""
    layers: int | None
    """The number of layers of the model at full size."""
    has_experts: bool
    """The model is a mixture of experts (MoE)."""

    @property
    def label(self) -> str:
        """The name of the variant, after that of its cell if there is a matrix. It is also its folder."""
        return label(self.cell, self.variant)


@dataclass(frozen=True)
class RunSpec:
    """What a run set out to decide, and how it differs from the setup in the report."""

    case: str
    scale: ScaleName
    stack_match: StackMatch
    units: list[VariantRef]
    """The variants, cell by cell. The first of each cell is its reference."""
    invariants: list[Invariant]
    bug: Bug | None
    expected: Status
    gpu_memory: int | None
    """The memory of the reporter's GPU, in bytes."""
    reported: list[Reported]
    doubts: list[str]
    """The caveats: reasons why this run might pass although the bug is there."""
    needs_gpu: str
    """The summary of a finding that only a GPU could decide."""
    other_ranks: str | None = None
    """How the rank count differs from the report's. If it does, an excess of memory or time is inconclusive."""
    other_gpu: str | None = None
    """How the GPU differs from the report's. If it does, running out of memory is inconclusive."""
    is_rehearsal: bool = False
    """Whether virtual GPUs took the place of the real ones of scale `full`, so that the run gives no verdict."""

    @property
    def claims(self) -> list[Claim]:
        """The claims of the bug, or none if the case has no bug."""
        return self.bug.claims if self.bug else []

    def invariant_for(self, check: CheckSpec) -> Invariant:
        """Return the case's invariant for a check, or one with no options if the case does not list the check."""
        listed = (invariant for invariant in self.invariants if invariant.spec is check)
        return next(listed, None) or Invariant(check=check.name)
