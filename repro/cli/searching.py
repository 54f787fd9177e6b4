"""The commands that run a case many times to search for something: `bisect`, `probe` and `shrink`."""

import shlex
import sys
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from repro.cli.options import JsonFlag, json_text, plan_from, with_run_options
from repro.registry.checks import COMPLETES
from repro.run.options import RunOptions
from repro.utils.errors import BadInput, CannotRun

if TYPE_CHECKING:
    from repro.search.probe import Prober

_SKIP_COMMIT = 125
"""The exit code that makes `git bisect run` skip a commit."""

_NO_BUG = "to tell the bug from a commit's other failures, `probe` needs a `bug`, and for a crash its `error`"

_FixFlag = Annotated[bool, typer.Option("--fix", help="Look for the fix: exit 0 where the bug shows, 1 where not.")]
_FreshFlag = Annotated[bool, typer.Option("--fresh", help="Run every probe again, whatever the cache has.")]
_with_search_options = with_run_options(
    "case", "scale", "gpu", "site", "nodes", "ranks_per_node", "pins", "cells", "jobs"
)


@_with_search_options
def bisect(
    *,
    package: Annotated[str | None, typer.Option(metavar="P", help="The package whose versions are tried.")] = None,
    oldest: Annotated[str | None, typer.Option("--from", metavar="V", help="The older end.")] = None,
    newest: Annotated[str | None, typer.Option("--to", metavar="V", help="The newer end.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="REF", help="In place of a package. Repeat it, the oldest first.")
    ] = None,
    options: RunOptions,
    fresh: _FreshFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the two neighbouring builds between which a case broke or was fixed."""
    from repro.report.markdown import bisected_text
    from repro.search.bisect import over_images, over_versions
    from repro.utils.redact import Redactor

    versions = (package, oldest, newest)
    if any(versions) if image else not all(versions):
        raise BadInput("give either --package, --from and --to, or --image for each image")
    plan = plan_from(options)
    try:
        if package and oldest and newest:
            bisected = over_versions(plan, package, (oldest, newest), _prober(fresh), _say)
        else:
            bisected = over_images(plan, image or [], _prober(fresh), _say)
    except KeyboardInterrupt:
        _say("Interrupted. The same command goes on from the probes so far")
        raise
    command = shlex.join(["repro", *(word for word in sys.argv[1:] if word != "--json")])
    text = bisected_text(bisected, command, Redactor(plan.loaded.document.text))
    print(json_text(vars(bisected) | {"text": text}) if as_json else text)
    raise typer.Exit(bisected.exit_code)


@_with_search_options
def probe(
    options: RunOptions,
    fix: _FixFlag = False,
    layers: Annotated[
        int | None, typer.Option(min=1, help="On the virtual GPU, measure only this many of the model's layers.")
    ] = None,
) -> None:
    """For `git bisect run`: exit 0 if the case passes, 1 if the bug shows, and 125 to skip the commit."""
    from repro.search.probe import quicker

    try:
        plan = plan_from(options)
        bug = plan.loaded.case.bug
        if bug is None or (not bug.error and any(claim.spec is COMPLETES for claim in bug.claims)):
            raise plan.loaded.document.error(("bug",), _NO_BUG)
        result = _prober(fresh=True, trusts_passes=False)(quicker(plan, layers))
    except CannotRun as error:
        print(f"unknown: {error}")
        raise typer.Exit(_SKIP_COMMIT) from None
    depth = f" at --layers {layers}" if layers else ""
    print(f"{result.outcome}{depth}: {result.reason}")
    exit_codes = {"shows": 0, "passes": 1} if fix else {"passes": 0, "shows": 1}
    raise typer.Exit(exit_codes.get(result.outcome, _SKIP_COMMIT))


@_with_search_options
def shrink(
    *,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default CASE-shrunk.yaml, here.")] = None,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Start no probe after this time.")] = 900,
    options: RunOptions,
    fresh: _FreshFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the smallest case that fails in the same way, and list what it needs."""
    from repro.report.terminal import smallest_text
    from repro.search.minimize import NotShown, minimize

    plan = plan_from(options)
    try:
        smallest = minimize(plan, _unused_case_path(out, plan.loaded.name), budget, _prober(fresh), _say)
    except NotShown as reason:
        _say(str(reason))
        raise typer.Exit(1) from None
    print(json_text(smallest) if as_json else smallest_text(smallest))


def _unused_case_path(out: Path | None, name: str) -> Path:
    """Return where to write the shrunk case. Its files and locks get the same stem, so no file may have that stem."""

    def is_unused(path: Path) -> bool:
        return not any(sibling.name.startswith(f"{path.stem}.") for sibling in path.parent.iterdir())

    if out is None:
        stems = (f"{name}-shrunk-{number}" if number > 1 else f"{name}-shrunk" for number in count(1))
        return next(filter(is_unused, (Path(f"{stem}.yaml") for stem in stems)))
    if out.suffix not in (".yaml", ".yml") or not out.parent.is_dir():
        raise BadInput(f"--out: {out} must be a .yaml file in a folder that exists")
    if not is_unused(out):
        raise BadInput(f"--out: {out.with_suffix('.*')} exists, and is never overwritten")
    return out


def _prober(fresh: bool, trusts_passes: bool = True) -> "Prober":
    from repro.pipeline import run_case
    from repro.search.probe import Prober

    return Prober(run_case, _say, fresh, trusts_passes)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
