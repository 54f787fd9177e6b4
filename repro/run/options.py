"""The options of a run, each declared once.

A field that is annotated with a `CliFlag` becomes an option of every command that asks for it (see
`repro.cli.options`), and the rerun line is written from the same declarations. `repro --help` imports this module, so
it must import nothing slow.
"""

import shlex
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from repro.protocol.virtual_gpu import GPUS, GpuName
from repro.utils import paths

if TYPE_CHECKING:
    from repro.stack.lock import Lock

MAX_COUNT = 4096
"""The largest number of nodes, and of ranks on one node, that a run may ask for."""


@dataclass(frozen=True)
class CliFlag:
    """How an option is spelt and explained on the command line."""

    name: str
    help: str
    metavar: str | None = None
    max: int | None = None
    """The largest value of an option that is a count. The smallest is 1."""


@dataclass(frozen=True)
class RerunOptions:
    """The options that are needed to repeat a run. `run.json` stores them under `options`, by these field names."""

    case: str
    """The name of a shipped case, or the path of a case or a bundle."""
    scale: Annotated[str | None, CliFlag("--scale", "By default the largest here that the case needs.")] = None
    site: Annotated[Path | None, CliFlag("--site", "A site file: where things run.", "FILE")] = None
    nodes: Annotated[int | None, CliFlag("--nodes", "The number of nodes, in place of the default.", max=MAX_COUNT)] = (
        None
    )
    ranks_per_node: Annotated[
        int | None, CliFlag("--ranks-per-node", "The ranks on each node, in place of the default.", max=MAX_COUNT)
    ] = None
    gpu: Annotated[GpuName | None, CliFlag("--gpu", f"Replace the case's GPU: {', '.join(GPUS)}.", "NAME")] = None
    pins: Annotated[
        list[str], CliFlag("--pin", "Replace a package; or a checkout or a wheel. Repeatable.", "PKG==VERSION")
    ] = field(default_factory=list)
    cells: Annotated[list[str], CliFlag("--cell", "Only this cell of the matrix. Repeatable.", "NAME")] = field(
        default_factory=list
    )
    fixed: Annotated[bool, CliFlag("--fixed", "Apply the case's fixed_in, and expect not_reproduced.")] = False
    image: Annotated[str | None, CliFlag("--image", "Run in this image from `repro image`; build none.", "REF")] = None
    inside: Annotated[str | None, CliFlag("--inside", "Run on this image's packages, not the stack.", "REF")] = None
    rehearse: Annotated[bool, CliFlag("--rehearse", "Try scale full with virtual GPUs for real ones.")] = False

    @property
    def names_a_shipped_case(self) -> bool:
        """Whether `case` is the name of a case that comes with the package."""
        return self.case in paths.shipped(paths.CASES)

    @property
    def may_name_a_bundle(self) -> bool:
        """Whether `case` is neither a shipped case nor a YAML file."""
        return not (self.names_a_shipped_case or self.case.endswith((".yaml", ".yml")))

    def arguments(self, scale: str) -> str:
        """Return the arguments of `repro` that repeat this run at the given scale, quoted for a shell."""
        return shlex.join(["run", self.case, *replace(self, scale=scale)._words(_WHERE), *self.changes()])

    def changes(self) -> list[str]:
        """Return the arguments that change what is run, as opposed to where it is run."""
        return self._words([option.name for option in fields(RerunOptions) if option.name not in ("case", *_WHERE)])

    def _words(self, names: list[str]) -> list[str]:
        """Return the command-line words for those of the named options that are set."""
        words = []
        for name in names:
            flag, value = FLAGS[name].name, getattr(self, name)
            if value is True:
                words.append(flag)
            elif value:
                for element in value if isinstance(value, list) else [value]:
                    words += [flag, str(element)]
        return words


@dataclass(frozen=True)
class RunOptions(RerunOptions):
    """Everything that the command line, a bundle or a search adds to a case."""

    jobs: Annotated[
        int | None,
        CliFlag("--jobs", "How many launches may run at once. Default: 1, or 2 small ones of a CPU run.", max=64),
    ] = None
    source: Path | None = None
    """If `case` is a bundle, the file into which its case was unpacked."""
    locks: list["Lock"] = field(default_factory=list)
    """If `case` is a bundle, the locks that it holds."""
    claimed_only: bool = False
    """Searches set this to leave out the variants that the report's claims do not need."""
    layers: int | None = None
    """Searches set this to measure at most so many layers on the virtual GPU."""


_WHERE = ["scale", "site", "image", "inside", "rehearse"]
"""The options that choose where a case runs, and leave what is run unchanged."""

FLAGS: dict[str, CliFlag] = {
    option.name: flag for option in fields(RunOptions) for flag in getattr(option.type, "__metadata__", ())
}
"""The flag of every option that has one, by field name."""
