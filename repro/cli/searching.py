"""`repro bisect`, `repro probe` and `repro shrink`."""

import json
import shlex
import sys
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from repro.cli.arguments import Case, Cells, Gpu, Jobs, Json, Nodes, Pins, Ranks, Scale, Site, plan_from
from repro.pipeline import INTERRUPTED, run_case
from repro.utils.errors import BadInput, CannotRun

if TYPE_CHECKING:
    from repro.run.plan import Plan
    from repro.search.probe import Prober

Fresh = Annotated[bool, typer.Option("--fresh", help="Run every probe again, whatever the cache has.")]
Images = Annotated[
    list[str] | None, typer.Option(metavar="REF", help="In place of a package. Repeat it, the oldest first.")
]
_SKIP = 125
"""To `git bisect run`."""


def bisect(
    case: Case,
    package: Annotated[str | None, typer.Option(metavar="P", help="The package whose versions are tried.")] = None,
    oldest: Annotated[str | None, typer.Option("--from", metavar="V", help="The older end.")] = None,
    newest: Annotated[str | None, typer.Option("--to", metavar="V", help="The newer end.")] = None,
    image: Images = None,
    scale: Scale = None,
    gpu: Gpu = None,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    pin: Pins = None,
    cell: Cells = None,
    jobs: Jobs = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Find the two neighbouring builds between which a case broke or was fixed."""
    from repro.protocol.io import to_jsonable
    from repro.report.searches import bisected_text
    from repro.search.builds import over_images, over_versions
    from repro.utils.redact import Redactor

    if not (bool(package) == bool(oldest) == bool(newest) != bool(image)):
        raise BadInput("give either --package, --from and --to, or --image for each image")
    plan = plan_from(case, scale, site, nodes, ranks_per_node, pin, False, cell, jobs, gpu=gpu)
    try:
        if package and oldest and newest:
            found = over_versions(plan, package, (oldest, newest), _prober(fresh), _say)
        else:
            found = over_images(plan, image or [], _prober(fresh), _say)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the probes so far", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    command = shlex.join(["repro", *(each for each in sys.argv[1:] if each != "--json")])
    text = bisected_text(found, command, Redactor(plan.loaded.document.text))
    print(json.dumps(to_jsonable(found) | {"text": text}, indent=2) if as_json else text)
    raise typer.Exit(found.exit_code)


def probe(
    case: Case,
    pin: Pins = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Look for the fix: exit 0 where the bug shows, 1 where not.")
    ] = False,
    scale: Scale = None,
    gpu: Gpu = None,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    cell: Cells = None,
    jobs: Jobs = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="On the virtual GPU, measure only this many of the model's layers.")
    ] = None,
) -> None:
    """For `git bisect run`: exit 0 if the case passes, 1 if the bug shows, and 125 to skip the commit."""
    from repro.search.probe import quicker

    try:
        plan = plan_from(case, scale, site, nodes, ranks_per_node, pin, False, cell, jobs, gpu=gpu)
        bug = plan.loaded.case.bug
        if bug is None or (not bug.error and any(each.check == "completes" for each in bug.claims)):
            message = (
                "to tell the bug from a commit's other failures, `probe` needs a `bug`, and for a crash its `error`"
            )
            raise plan.loaded.document.error(("bug",), message)
        seen = _prober(fresh=True, trusts_passes=False)(quicker(plan, layers))
    except CannotRun as error:
        print(f"unknown: {error}")
        raise typer.Exit(_SKIP) from None
    print(f"{seen.outcome}{f' at --layers {layers}' if layers else ''}: {seen.reason}")
    raise typer.Exit(int((seen.outcome == "shows") != fix) if seen.outcome in ("shows", "passes") else _SKIP)


def shrink(
    case: Case,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default CASE-shrunk.yaml, here.")] = None,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Start no probe after this time.")] = 900,
    scale: Scale = None,
    gpu: Gpu = None,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    pin: Pins = None,
    cell: Cells = None,
    jobs: Jobs = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Write the smallest case that fails in the same way, and list what it needs."""
    from repro.protocol.io import to_jsonable
    from repro.report.searches import smallest_text
    from repro.search.minimize import NotShown, minimize

    plan = plan_from(case, scale, site, nodes, ranks_per_node, pin, False, cell, jobs, gpu=gpu)
    try:
        found = minimize(plan, _new_case(out, plan.loaded.name), budget, _prober(fresh), _say)
    except NotShown as reason:
        print(reason, file=sys.stderr)
        raise typer.Exit(1) from None
    print(json.dumps(to_jsonable(found), indent=2) if as_json else smallest_text(found))


def _new_case(out: Path | None, name: str) -> Path:
    """Its files and locks lie beside it, under names that begin like its own."""

    def is_free(path: Path) -> bool:
        return not any(each.name.startswith(f"{path.stem}.") for each in path.parent.iterdir())

    if out is None:
        return next(filter(is_free, (Path(f"{name}-shrunk{f'-{n}' * (n > 1)}.yaml") for n in count(1))))
    if out.suffix not in (".yaml", ".yml") or not out.parent.is_dir():
        raise BadInput(f"--out: {out} must be a .yaml file in a folder that exists")
    if not is_free(out):
        raise BadInput(f"--out: {out.with_suffix('.*')} exists, and is never overwritten")
    return out


def _prober(fresh: bool, trusts_passes: bool = True) -> "Prober":
    from repro.search.probe import Prober

    return Prober(_run, _say, fresh, trusts_passes)


def _run(plan: "Plan", folder: Path) -> None:
    try:
        run_case(plan, folder)
    except typer.Exit:
        raise KeyboardInterrupt from None


def _say(text: str) -> None:
    print(text, file=sys.stderr)
