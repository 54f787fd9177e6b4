"""The commands that run cases, and those that open a run afterwards: `run`, `all`, `judge`, `report` and `bundle`."""

import os
import shlex
import shutil
import sys
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from repro.cli.options import JsonFlag, case_names, json_text, plan_from, progress_display, with_run_options
from repro.protocol.io import write_text
from repro.report.formats import FORMATS, format_for
from repro.run.options import RunOptions
from repro.utils import paths
from repro.utils.errors import BadInput

if TYPE_CHECKING:
    from repro.run.folder import RunResult
    from repro.run.plan import Plan

OutFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default in ./runs.")]
_FormatChoice = Enum("_FormatChoice", {name: name for name in FORMATS}, type=str)  # type: ignore[misc]
_Format = Annotated[_FormatChoice | None, typer.Option("--format", help="By default markdown, or what --out ends in.")]
_AnyRun = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, a bundle, or the folder of `repro all`.")]


@with_run_options(
    *("case", "scale", "gpu", "site", "nodes", "ranks_per_node", "pins", "fixed", "cells", "jobs", "image", "inside"),
    "rehearse",
)
def run(
    options: RunOptions,
    out: OutFolder = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands or batch scripts; run none.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Set up a case's stack, train its variants and judge them."""
    from repro.pipeline import run_case
    from repro.run.folder import claim_folder, default_folder

    plan = plan_from(options)
    if dry_run:
        _print_commands_and_exit(plan, out or default_folder(plan.loaded.name), as_json)
    _print_verdict_and_exit(run_case(plan, claim_folder(out, plan.loaded.name)), as_json)


@with_run_options("scale", "site", "jobs")
def run_suite(
    options: RunOptions,
    cases: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CASE]...", help="By default every shipped case.", autocompletion=case_names),
    ] = None,
    fixed: Annotated[bool, typer.Option("--fixed", help="Only the cases with a fixed_in, with it applied.")] = False,
    out: OutFolder = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every case that this machine can decide, and print a table."""
    from repro.report.terminal import print_suite
    from repro.suite import run_all

    suite = run_all([replace(options, case=name, fixed=fixed) for name in cases or paths.shipped(paths.CASES)], out)
    if as_json:
        print(json_text(suite.summary))
    else:
        print_suite(suite)
    raise typer.Exit(suite.summary.exit_code)


def judge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a bundle.")], as_json: JsonFlag = False
) -> None:
    """Judge a run's records again. Needs no torch, and changes nothing."""
    from repro.bundle.read import judge_folder_or_bundle

    _print_verdict_and_exit(judge_folder_or_bundle(folder), as_json)


def report(
    folder: _AnyRun,
    choice: _Format = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file, in place of standard output.")] = None,
) -> None:
    """Print a run's report, to be posted: Markdown, JUnit XML or an HTML page."""
    from repro.bundle.read import judge_folder_or_bundle
    from repro.run.folder import SUMMARY
    from repro.suite import judge_suite

    if out and out.exists():
        raise BadInput(f"--out: {out} exists, and is never overwritten")
    report_format = FORMATS[choice.value] if choice else format_for(out)
    if (folder / SUMMARY).is_file():
        text = report_format.render_suite(judge_suite(folder))
    else:
        text = report_format.render_run(judge_folder_or_bundle(folder, detailed=True))
    if out:
        write_text(out, text)
    else:
        sys.stdout.buffer.write(text.encode())  # XML and HTML say that they are UTF-8, whatever the locale.


def bundle(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default DIR's name with .tar.gz, here.")] = None,
) -> None:
    """Pack a run into one archive that `judge` and `run` open, and print its path."""
    from repro.bundle.write import write_bundle

    print(write_bundle(folder, out))


def _print_commands_and_exit(plan: "Plan", folder: Path, as_json: bool) -> NoReturn:
    """Print what each launch would run, for `--dry-run`. The exit code is 3 if any launch cannot run."""
    from repro.run.scheduler import dry_run

    with progress_display() as display:
        launches = list(dry_run(plan, folder, display.say))
    if as_json:
        rows = [{"launch": name, "commands": commands, "cannot_run": reason} for name, commands, reason in launches]
        print(json_text(rows))
    else:
        for name, commands, reason in launches:
            print(f"# {name}\n{commands}" if commands else f"# {name} cannot run: {' '.join(str(reason).split())}\n")
    raise typer.Exit(3 if any(reason for _, _, reason in launches) else 0)


def _print_verdict_and_exit(result: "RunResult", as_json: bool) -> NoReturn:
    from repro.report.terminal import print_report
    from repro.report.view import unexpected_pass

    if as_json:
        print(json_text(result.verdict))
        if warning := unexpected_pass(result.verdict):
            print(f"{result.verdict.case}: {warning}", file=sys.stderr)
    else:
        print_report(result, program_name())
    raise typer.Exit(result.verdict.exit_code)


def program_name() -> str:
    """Return the command with which this user can start `repro` again. After `make`, it is not on their PATH."""
    called = Path(sys.argv[0])
    if called.name != "repro":
        return "python -m repro"
    on_path = shutil.which("repro")
    if on_path and Path(on_path).resolve() == called.resolve():
        return "repro"
    in_subfolder = called.absolute().is_relative_to(Path.cwd()) and called.absolute().parent != Path.cwd()
    return shlex.quote(os.path.relpath(called) if in_subfolder else str(called.absolute()))
