"""The arguments that commands share, and the plan that they make."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from repro.protocol.virtual_gpu import GPUS, GpuName, gpu_named

if TYPE_CHECKING:
    from repro.run.plan import Plan


class ScaleName(str, Enum):
    cpu = "cpu"
    virtual_gpu = "virtual-gpu"
    one_gpu = "one-gpu"
    full = "full"


def case_names(incomplete: str) -> list[str]:
    """For the shell, which offers files where there is none."""
    from repro.utils import paths

    here = [each.name for each in Path().glob("*.y*ml")]
    return [each for each in [*paths.shipped(paths.CASES), *sorted(here)] if each.startswith(incomplete)]


def stack_names(incomplete: str) -> list[str]:
    from repro.utils import paths

    return [each for each in paths.shipped(paths.STACKS) if each.startswith(incomplete)] + case_names(incomplete)


Case = Annotated[
    str, typer.Argument(metavar="CASE", help="A shipped case's name, a file or a bundle.", autocompletion=case_names)
]
Scale = Annotated[ScaleName | None, typer.Option(help="By default the largest here that the case needs.")]
Gpu = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"Replace the case's GPU: {', '.join(GPUS)}.", autocompletion=lambda: list(GPUS)),
]
Site = Annotated[Path | None, typer.Option(metavar="FILE", help="A site file: where things run.")]
Nodes = Annotated[int | None, typer.Option(min=1, max=4096, help="Replace the case's node count.")]
Ranks = Annotated[int | None, typer.Option(min=1, max=4096, help="Replace the case's gpus_per_node.")]
Pins = Annotated[
    list[str] | None,
    typer.Option(metavar="PKG==VERSION", help="Replace a package; or a checkout or a wheel. Repeatable."),
]
Cells = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this cell of the matrix. Repeatable.")]
Fixed = Annotated[bool, typer.Option("--fixed", help="Apply the case's fixed_in, and expect not_reproduced.")]
Image = Annotated[str | None, typer.Option(metavar="REF", help="Run in this image from `repro image`; build none.")]
Inside = Annotated[str | None, typer.Option(metavar="REF", help="Run on the packages of this image, not the stack.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default in ./runs.")]
Jobs = Annotated[
    int | None,
    typer.Option(min=1, max=64, help="How many launches may run at once. Default: 1, or 2 small ones of a CPU run."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def plan_from(
    case: str,
    scale: ScaleName | None,
    site: Path | None = None,
    nodes: int | None = None,
    ranks_per_node: int | None = None,
    pins: list[str] | None = None,
    fixed: bool = False,
    cells: list[str] | None = None,
    jobs: int | None = None,
    image: str | None = None,
    inside: str | None = None,
    gpu: str | None = None,
) -> "Plan":
    from repro.launch.machine import this_machine
    from repro.run.options import RunOptions
    from repro.run.plan import make_plan

    pins = _built(pins) if pins else []
    options = RunOptions(
        case,
        scale.value if scale else None,
        site,
        nodes,
        ranks_per_node,
        pins=pins,
        fixed=fixed,
        cells=cells or [],
        jobs=jobs,
        image=image,
        inside=inside,
        gpu=None if gpu is None else _gpu_name(gpu),
    )
    if may_be_a_bundle(case):
        from repro.bundle.read import is_bundle, options_from

        options = options_from(Path(case), options) if is_bundle(Path(case)) else options
    return make_plan(options, this_machine())


def _gpu_name(text: str) -> GpuName:
    from repro.utils.errors import BadInput

    try:
        return gpu_named(text)
    except ValueError as error:
        raise BadInput(f"--gpu: {error}") from None


def may_be_a_bundle(case: str) -> bool:
    from repro.utils import paths

    return case not in paths.shipped(paths.CASES) and not case.endswith((".yaml", ".yml"))


def _built(pins: list[str]) -> list[str]:
    from repro.report.console import ProgressDisplay
    from repro.stack.local_wheel import local_pin, names_a_path

    with ProgressDisplay() as display:
        return [local_pin(_path(each), display.say) if names_a_path(each) else each for each in pins]


def _path(text: str) -> Path:
    """A shell leaves the tilde of `--pin=~/thunder` alone."""
    return Path(text).expanduser() if text.startswith("~/") else Path(text)
