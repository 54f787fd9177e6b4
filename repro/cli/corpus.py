"""`repro all`: every case that this machine can decide, and a table."""

import json
from typing import Annotated

import typer

from repro.cli.arguments import Jobs, Json, Out, Scale, Site, case_names, plan_from
from repro.pipeline import run_case, sparing_the_verdict
from repro.utils.errors import BadInput, CannotRun

Cases = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CASE]...", help="By default every shipped case.", autocompletion=case_names),
]
Fixed = Annotated[bool, typer.Option("--fixed", help="Only the cases with a fixed_in, with it applied.")]


def run_all(
    cases: Cases = None,
    scale: Scale = None,
    site: Site = None,
    fixed: Fixed = False,
    out: Out = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Run every case that this machine can decide, and print a table."""
    from repro.protocol.io import to_jsonable, write_json
    from repro.report.formats import write_overview
    from repro.report.summary import CaseRow, SuiteResult, SuiteSummary, print_summary
    from repro.run.folder import SUMMARY, RunResult, claim_folder
    from repro.utils import paths

    names = cases or paths.shipped(paths.CASES)
    plans = [plan_from(name, scale, site, jobs=jobs) for name in names]  # Bad input shows before anything runs.
    folders = [each.loaded.name for each in plans]
    if len(set(folders)) < len(folders):
        raise BadInput(f"two cases are named {max(folders, key=folders.count)}; run them one at a time")
    has_fix = [bool(each.loaded.case.bug and each.loaded.case.bug.fixed_in) for each in plans]
    if fixed:
        both = zip(names, plans, has_fix, strict=True)
        plans = [plan_from(name, scale, site, fixed=True, jobs=jobs) if fix else plan for name, plan, fix in both]
    folder = claim_folder(out, "all", records=False)
    runs: dict[str, RunResult] = {}
    lines = [  # So that a run that is cut short never reads as a pass.
        CaseRow(plan.loaded.name, plan.scale, "skipped", None, skip_reason)
        if (skip_reason := "it has no fixed_in" if fixed and not fix else plan.skip_reason)
        else CaseRow(plan.loaded.name, plan.scale, "inconclusive", False, "it had not ended when this was written")
        for plan, fix in zip(plans, has_fix, strict=True)
    ]

    def store() -> None:
        write_json(folder / SUMMARY, SuiteSummary(lines))
        with sparing_the_verdict():
            write_overview(SuiteResult(SuiteSummary(lines), runs), folder)

    store()
    for index, plan in enumerate(plans):
        if lines[index].status == "skipped":
            continue
        name = plan.loaded.name
        try:
            runs[name] = run_case(plan, claim_folder(folder / name, name))
            lines[index] = CaseRow.of(runs[name])
        except (BadInput, CannotRun) as error:
            lines[index] = CaseRow(name, plan.scale, "inconclusive", False, str(error))
        store()
    summary = SuiteSummary(lines)
    if as_json:
        print(json.dumps(to_jsonable(summary), indent=2))
    else:
        print_summary(summary, folder)
    raise typer.Exit(summary.exit_code)
