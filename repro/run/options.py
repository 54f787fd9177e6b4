"""What the command line adds to a case."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from repro.case.invariants import Scale


@dataclass(frozen=True)
class Options:
    case: str
    """A shipped name or a path."""
    scale: Scale | None = None
    site: Path | None = None
    nodes: int | None = None
    ranks_per_node: int | None = None
    pins: list[str] = field(default_factory=list)
    fixed: bool = False
    cells: list[str] = field(default_factory=list)
    jobs: int = 1

    def arguments(self, scale: Scale) -> str:
        """The arguments of `repro` that repeat this run."""
        words = ["run", self.case, "--scale", scale]
        for option, value in (
            ("--site", self.site),
            ("--nodes", self.nodes),
            ("--ranks-per-node", self.ranks_per_node),
        ):
            words += [option, str(value)] if value else []
        for pin in self.pins:
            words += ["--pin", pin]
        for cell in self.cells:
            words += ["--cell", cell]
        return shlex.join(words + ["--fixed"] * self.fixed)
