"""Runs several cases into one folder, as `repro all` does, and judges such a folder again."""

from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from repro.bundle.read import apply_bundle
from repro.launch.machine import this_machine
from repro.pipeline import run_case
from repro.protocol.io import write_json
from repro.protocol.job import FORMAT
from repro.report.formats import warn_if_reports_fail, write_suite_reports
from repro.report.view import CaseRow, SuiteResult, SuiteSummary
from repro.run.folder import RUN, SUMMARY, claim_folder, judge_folder, with_details
from repro.run.options import RunOptions
from repro.run.plan import Plan
from repro.run.planner import make_plan
from repro.utils.errors import BadInput, CannotRun


def run_all(cases: list[RunOptions], out: Path | None = None) -> SuiteResult:
    """Run every case that this machine can decide, each into a run folder under `out` or a new folder under ./runs.

    Every case is planned first, so that bad input shows before anything runs. The summary and the reports are written
    again after each case. A case whose options have `fixed` is skipped if it has no `fixed_in`.
    """
    plans, rows = zip(*map(_plan_case, cases), strict=True)
    names = [row.case for row in rows]
    if len(set(names)) < len(names):
        raise BadInput(f"two cases are named {max(names, key=names.count)}; run them one at a time")
    suite = SuiteResult(claim_folder(out, "all", records=False), SuiteSummary(list(rows)), runs={})
    _store(suite)
    for index, (name, plan) in enumerate(zip(names, plans, strict=True)):
        if rows[index].status == "skipped":
            continue
        try:
            suite.runs[name] = run_case(plan, claim_folder(suite.folder / name, name))
            suite.summary.cases[index] = CaseRow.of(suite.runs[name])
        except (BadInput, CannotRun) as error:
            suite.summary.cases[index] = replace(rows[index], reason=str(error))
        _store(suite)
    return suite


def _plan_case(options: RunOptions) -> tuple[Plan, CaseRow]:
    """Return a case's plan and its row before it has run.

    The row is inconclusive unless the case is skipped, so that a suite that is cut short never reads as a pass.
    """
    plan = make_plan(apply_bundle(replace(options, fixed=False)), this_machine())
    bug = plan.loaded.case.bug
    lacks_fix = options.fixed and not (bug and bug.fixed_in)
    if options.fixed and not lacks_fix:
        plan = make_plan(replace(plan.options, fixed=True), plan.machine)
    if skip_reason := "it has no fixed_in" if lacks_fix else plan.skip_reason:
        return plan, CaseRow(plan.loaded.name, plan.scale, "skipped", None, skip_reason)
    return plan, CaseRow(plan.loaded.name, plan.scale, "inconclusive", False, "it had not ended when this was written")


def _store(suite: SuiteResult) -> None:
    write_json(suite.folder / SUMMARY, suite.summary)
    with warn_if_reports_fail():
        write_suite_reports(suite)


def judge_suite(folder: Path) -> SuiteResult:
    """Read the folder that `run_all` wrote, and judge each of its runs afresh."""
    try:
        stored = TypeAdapter(SuiteSummary).validate_json((folder / SUMMARY).read_bytes())
    except ValidationError:
        raise BadInput(f"{folder / SUMMARY} is damaged") from None
    if stored.format != FORMAT:
        raise BadInput(f"{folder / SUMMARY}: format {stored.format} is not one that this version reads; upgrade it")
    present = {run_file.parent.name for run_file in folder.glob(f"*/{RUN}")}
    names = [row.case for row in stored.cases if row.folder]
    if lost := [name for name in names if name not in present]:
        raise BadInput(f"{folder} has lost the run folder of {lost[0]!r:.100}")
    runs = {name: with_details(judge_folder(folder / name)) for name in names}
    rows = [replace(CaseRow.of(runs[row.case]), case=row.case) if row.folder else row for row in stored.cases]
    return SuiteResult(folder, SuiteSummary(rows), runs)
