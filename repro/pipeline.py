"""A whole run, from its plan to its stored verdict and reports. Read this module first.

`repro.run.planner.make_plan` turns a case, the options and a machine into a plan. `run_case` does the rest.
"""

import sys
from dataclasses import replace
from pathlib import Path

from repro.report.console import ProgressDisplay
from repro.report.formats import warn_if_reports_fail, write_reports, write_verdict
from repro.run.folder import RunResult, judge_folder, with_details
from repro.run.plan import Plan
from repro.run.prepare import check_site, install_stacks, resolve_stacks, save_case, save_plan, size_models
from repro.run.scheduler import Display, Scheduler
from repro.utils.errors import BadInput

PREPARATION = (check_site, resolve_stacks, install_stacks, size_models)
"""The stages before the launches, in order. Each takes a plan and returns a new one."""


def run_case(plan: Plan, folder: Path) -> RunResult:
    """Prepare, launch, judge and report a planned run, in a new run folder."""
    try:
        with ProgressDisplay() as display:
            verb = "Rehearsing" if plan.options.rehearse else "Running"
            display.say(f"{verb} {plan.loaded.name} at scale {plan.scale}, into {folder}")
            plan = prepare(plan, folder, display)
            Scheduler(plan, folder, display).run()
    except KeyboardInterrupt:
        print(f"Interrupted. The records so far are in {folder}", file=sys.stderr)
        raise
    result = judge_folder(folder)
    write_verdict(result, folder)
    with warn_if_reports_fail():
        result = with_details(result)
        write_reports(result, folder)
    return result


def prepare(plan: Plan, folder: Path, display: Display) -> Plan:
    """Take the plan through the stages of preparation. The folder can be judged wherever the run stops."""
    save_case(plan, folder)
    save_plan(plan, folder)
    for stage in PREPARATION:
        try:
            plan = stage(plan, display.say)
        except BadInput as error:
            plan = replace(plan, variants=[replace(planned, skip_reason=str(error)) for planned in plan.variants])
            raise
        finally:
            save_plan(plan, folder)
    return plan
