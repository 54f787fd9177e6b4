"""The commands of `repro`."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from repro import __version__
from repro.cli import cache, corpus, importing, reporting, searching, sharing, sites
from repro.cli.arguments import (
    Case,
    Cells,
    Fixed,
    Gpu,
    Image,
    Inside,
    Jobs,
    Json,
    Nodes,
    Out,
    Pins,
    Ranks,
    Scale,
    ScaleName,
    Site,
    case_names,
    may_be_a_bundle,
    plan_from,
    stack_names,
)
from repro.pipeline import run_case
from repro.utils.errors import BadInput

if TYPE_CHECKING:
    from repro.run.folder import RunResult

app = typer.Typer(
    help="Reproduce distributed-training bug reports.\n\n"
    "Exit codes: 0 as the case expects, 1 not as it expects, 2 bad input, 3 could not run or decide here.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"thunder-repro {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(version: Version = False) -> None:
    pass


@app.command("list")
def list_cases(as_json: Json = False) -> None:
    """List the shipped cases."""
    from repro.case.load import find_case, load_case
    from repro.utils import paths

    cases = [load_case(find_case(name)) for name in paths.shipped(paths.CASES)]
    rows = [{"case": each.name, "stack": each.variants[0].stack.name, "title": each.case.title} for each in cases]
    width = max(len(row["case"]) for row in rows)
    lines = (f"{row['case']:<{width}}  {row['stack']:<7}  {row['title']}" for row in rows)
    print(json.dumps(rows, indent=2) if as_json else "\n".join(lines))


@app.command()
def show(
    case: Case,
    scale: Scale = None,
    gpu: Gpu = None,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    pin: Pins = None,
    fixed: Fixed = False,
    cell: Cells = None,
    image: Image = None,
    as_json: Json = False,
) -> None:
    """Print what `run` would do, with every choice resolved. Installs nothing."""
    from repro.report.plan import plan_data, plan_text

    plan = plan_from(case, scale, site, nodes, ranks_per_node, pin, fixed, cell, image=image, gpu=gpu)
    print(json.dumps(plan_data(plan), indent=2) if as_json else plan_text(plan).rstrip())


@app.command()
def validate(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Case files or names.", autocompletion=case_names)
    ],
) -> None:
    """Check cases without running them."""
    from repro.case.load import find_case, load_case
    from repro.models.validate import check_models

    problems = []
    for file in files:
        try:
            loaded = plan_from(file, ScaleName.cpu).loaded if may_be_a_bundle(file) else load_case(find_case(file))
            unchecked = not check_models(loaded)
        except BadInput as error:
            problems.append(str(error))
            continue
        print(f"{file}: valid" + "; the model is checked once the stack is locked or installed" * unchecked)
        for variant in loaded.variants:
            for note in variant.resolved_flags.notes:
                print(f"{file}: note: {variant.label}: {note}", file=sys.stderr)
    if problems:
        raise BadInput("\n".join(problems))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a case, for editors."""
    from repro.case.schema import case_json_schema

    print(json.dumps(case_json_schema(), indent=2))


@app.command()
def lock(
    stack: Annotated[
        str, typer.Argument(metavar="STACK", help="A stack, or a case that has one inline.", autocompletion=stack_names)
    ],
) -> None:
    """Resolve a stack into a lock with hashes and LitGPT's model catalogue, and pin its base image by digest."""
    from repro.report.console import ProgressDisplay
    from repro.run.locking import lock_stacks

    with ProgressDisplay() as display:
        written = list(lock_stacks(stack, display.say))
    print(*written, sep="\n")


@app.command(hidden=True)
def releases() -> None:
    """Print the table of releases that `import` goes by, as the index has it today."""
    from repro.report.console import ProgressDisplay
    from repro.stack.releases import shipped_releases_now

    with ProgressDisplay() as display:
        table = shipped_releases_now(display.say)
    print(table)


@app.command()
def run(
    case: Case,
    scale: Scale = None,
    gpu: Gpu = None,
    site: Site = None,
    nodes: Nodes = None,
    ranks_per_node: Ranks = None,
    pin: Pins = None,
    fixed: Fixed = False,
    cell: Cells = None,
    out: Out = None,
    jobs: Jobs = None,
    image: Image = None,
    inside: Inside = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands or batch scripts; run none.")] = False,
    as_json: Json = False,
) -> None:
    """Set up a case's stack, train its variants and judge them."""
    from repro.run import folder as layout

    plan = plan_from(case, scale, site, nodes, ranks_per_node, pin, fixed, cell, jobs, image, inside, gpu)
    if dry_run:
        sites.print_commands(plan, out or layout.default_folder(plan.loaded.name), as_json)
    _conclude(run_case(plan, layout.claim_folder(out, plan.loaded.name)), as_json)


@app.command()
def judge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a bundle.")], as_json: Json = False
) -> None:
    """Judge a run's records again. Needs no torch, and changes nothing."""
    from repro.bundle.read import judge_folder_or_bundle

    _conclude(judge_folder_or_bundle(folder), as_json)


app.command("import")(importing.import_report)
app.command()(searching.bisect)
app.command()(searching.probe)
app.command()(searching.shrink)
app.command("all")(corpus.run_all)
app.command()(reporting.report)
app.command()(sharing.image)
app.command()(sharing.bundle)
app.command()(sites.doctor)
app.command()(cache.cache)
app.command(hidden=True)(sites.node)


def _conclude(judged: "RunResult", as_json: bool) -> NoReturn:
    from repro.protocol.io import to_jsonable
    from repro.report.terminal import print_report
    from repro.report.view import unexpected_pass

    if as_json:
        print(json.dumps(to_jsonable(judged.verdict), indent=2))
        if warning := unexpected_pass(judged.verdict):
            print(f"{judged.verdict.case}: {warning}", file=sys.stderr)
    else:
        print_report(judged, _program())
    raise typer.Exit(judged.verdict.exit_code)


def _program() -> str:
    """How this user calls us: after `make`, `repro` is not on their PATH."""
    called = Path(sys.argv[0])
    if called.name != "repro":
        return "python -m repro"
    found = shutil.which("repro")
    if found and Path(found).resolve() == called.resolve():
        return "repro"
    inside = called.absolute().is_relative_to(Path.cwd()) and called.absolute().parent != Path.cwd()
    return shlex.quote(os.path.relpath(called) if inside else str(called.absolute()))
