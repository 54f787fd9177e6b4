"""The table of `repro`'s commands, and the commands that read a case without running it."""

import sys
from typing import Annotated

import typer

from repro import __version__
from repro.cli import doctor, environment, reports, running, searching
from repro.cli.options import JsonFlag, case_names, json_text, plan_from, with_run_options
from repro.registry.scales import CPU_SCALE
from repro.run.options import RunOptions
from repro.utils import paths
from repro.utils.errors import BadInput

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


_Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _global_options(version: _Version = False) -> None:
    """Declare the options that come before any command."""


def list_cases(as_json: JsonFlag = False) -> None:
    """List the shipped cases."""
    from repro.case.load import find_case, load_case

    cases = [load_case(find_case(name)) for name in paths.shipped(paths.CASES)]
    rows = [{"case": case.name, "stack": case.variants[0].stack.name, "title": case.case.title} for case in cases]
    width = max(len(row["case"]) for row in rows)
    lines = (f"{row['case']:<{width}}  {row['stack']:<7}  {row['title']}" for row in rows)
    print(json_text(rows) if as_json else "\n".join(lines))


@with_run_options(
    "case", "scale", "gpu", "site", "nodes", "ranks_per_node", "pins", "fixed", "cells", "image", "rehearse"
)
def show(options: RunOptions, as_json: JsonFlag = False) -> None:
    """Print what `run` would do, with every choice resolved. Installs nothing."""
    from repro.run.describe import plan_data, plan_text

    plan = plan_from(options)
    print(json_text(plan_data(plan)) if as_json else plan_text(plan).rstrip())


def validate(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Case files or names.", autocompletion=case_names)
    ],
) -> None:
    """Check cases without running them."""
    from repro.case.load import find_case, load_case
    from repro.models.base import check_models

    problems = []
    for file in files:
        options = RunOptions(file, CPU_SCALE.name)
        try:
            loaded = plan_from(options).loaded if options.may_name_a_bundle else load_case(find_case(file))
            remark = "" if check_models(loaded) else "; the model is checked once the stack is locked or installed"
        except BadInput as error:
            problems.append(str(error))
            continue
        print(f"{file}: valid{remark}")
        for variant in loaded.variants:
            for note in variant.resolved_flags.notes:
                print(f"{file}: note: {variant.label}: {note}", file=sys.stderr)
    if problems:
        raise BadInput("\n".join(problems))


def schema(
    verdict: Annotated[bool, typer.Option("--verdict", help="Print the schema of verdict.json instead.")] = False,
) -> None:
    """Print the JSON Schema of a case, for editors."""
    if verdict:
        from repro.verdict.judge import verdict_json_schema as json_schema
    else:
        from repro.case.schema import case_json_schema as json_schema

    print(json_text(json_schema()))


# `repro --help` lists the commands in this order.
app.command("list")(list_cases)
app.command()(show)
app.command()(validate)
app.command()(schema)
app.command()(environment.lock)
app.command()(environment.releases)
app.command()(running.run)
app.command()(running.judge)
app.command("import")(reports.import_report)
app.command("triage")(reports.triage_report)
app.command()(searching.bisect)
app.command()(searching.probe)
app.command()(searching.shrink)
app.command("all")(running.run_suite)
app.command()(running.report)
app.command()(environment.image)
app.command()(running.bundle)
app.command()(doctor.doctor)
app.command()(environment.cache)
app.command(hidden=True)(environment.node)
