"""What the command line adds to a case."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from repro.case.invariants import ScaleName
from repro.protocol.virtual_gpu import GpuName
from repro.stack.lock import Lock


@dataclass(frozen=True)
class RunOptions:
    case: str
    """A shipped name, or the path of a case or a bundle."""
    scale: ScaleName | None = None
    site: Path | None = None
    nodes: int | None = None
    ranks_per_node: int | None = None
    pins: list[str] = field(default_factory=list)
    fixed: bool = False
    cells: list[str] = field(default_factory=list)
    jobs: int | None = None
    image: str | None = None
    source: Path | None = None
    """The case's file, where `case` is a bundle."""
    locks: list[Lock] = field(default_factory=list)
    """Those of a bundle."""
    inside: str | None = None
    """An image whose own packages take the place of the stack."""
    gpu: GpuName | None = None
    """Replaces the case's `gpu` and `gpu_memory`."""
    claimed_only: bool = False
    """For searches: leave out the variants that the report's claims do not need."""
    layers: int | None = None
    """For searches: measure at most this many layers on the virtual GPU."""

    def arguments(self, scale: ScaleName) -> str:
        """The arguments of `repro` that repeat this run."""
        words = ["run", self.case, "--scale", scale]
        for option, value in (("--site", self.site), ("--image", self.image), ("--inside", self.inside)):
            words += [option, str(value)] if value else []
        return shlex.join(words + self.changes())

    def changes(self) -> list[str]:
        """The arguments that change what is run, wherever it is run."""
        words = []
        for option, value in (("--nodes", self.nodes), ("--ranks-per-node", self.ranks_per_node), ("--gpu", self.gpu)):
            words += [option, str(value)] if value else []
        for pin in self.pins:
            words += ["--pin", pin]
        for cell in self.cells:
            words += ["--cell", cell]
        return words + ["--fixed"] * self.fixed
