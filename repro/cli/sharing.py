"""The commands that make something to send to a reporter."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from repro.cli.arguments import Case, Cells, Fixed, Json, Nodes, Pins, Ranks, ScaleName, Site, plan_from
from repro.utils.errors import BadInput

_LICENCE = (
    "If its base is an NGC image, read the NVIDIA Deep Learning Container License, which the base's page in the NGC "
    "catalog links to, before you pass it on. `repro bundle` shares the recipe alone."
)


def image(
    case: Case,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    pin: Pins = None,
    fixed: Fixed = False,
    cell: Cells = None,
    push: Annotated[str | None, typer.Option(metavar="REF", help="Push it, and print its name by digest.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it to a file for `docker load`.")] = None,
    as_json: Json = False,
) -> None:
    """Build an image that runs the case on its own, and print its name."""
    from repro.container import docker_client
    from repro.report.console import ProgressDisplay
    from repro.run.images import case_image

    _check_targets(push, save)
    plan = plan_from(case, ScaleName.cpu, site, nodes, ranks_per_node, pin, fixed, cell)
    with ProgressDisplay() as display:
        engine, built = case_image(plan, display.say)
        if save:
            docker_client.save(engine, built.tag, save, display.say)
        pushed = docker_client.push(engine, built.tag, push, display.say) if push else None
    if push or save:
        print(_LICENCE, file=sys.stderr)
    about = {"tag": built.tag, "id": built.id, "base": built.base, "pushed": pushed, "saved": save and str(save)}
    print(json.dumps(about, indent=2) if as_json else pushed or built.tag)


def _check_targets(push: str | None, save: Path | None) -> None:
    """Before the build, which takes minutes."""
    from repro.container.reference import check_reference

    try:
        if push is not None and "@" in check_reference(push):
            raise ValueError("the registry chooses the digest; leave it out")
    except ValueError as error:
        raise BadInput(f"--push: {error}") from None
    if save and save.exists():
        raise BadInput(f"--save: {save} exists, and is never overwritten")
    try:
        if save:
            tempfile.NamedTemporaryFile(dir=save.parent).close()
    except OSError as error:
        raise BadInput(f"--save: {save} cannot be written: {error.strerror}") from None


def bundle(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default DIR's name with .tar.gz, here.")] = None,
) -> None:
    """Pack a run into one archive that `judge` and `run` open, and print its path."""
    from repro.bundle.write import write_bundle

    print(write_bundle(folder, out))
