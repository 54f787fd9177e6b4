"""Drafts the case of a report, and runs it on the reporter's versions and on the newest."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from repro.importer.draft import NO_COMMAND, WORKLOAD_TEMPLATE, Draft, format_draft
from repro.importer.environment import ReleaseIndex, pinned_versions_of
from repro.importer.script_output import is_generated_code
from repro.importer.script_stack import python_range
from repro.launch.machine import this_machine
from repro.launch.sandbox import missing_sandbox
from repro.pipeline import run_case
from repro.protocol.io import write_text
from repro.run.folder import RunResult, claim_folder
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.stack.lock import committed_lock
from repro.stack.spec import package_name, shipped_stack
from repro.utils.errors import BadInput, CannotRun

DRAFT_FOLDER = "draft"
"""The folder inside the run folder that holds the case and its files, to be edited and shipped."""
NEWEST = "newest"
"""The run folder, inside the first, of the run on the newest versions."""


@dataclass(frozen=True)
class Triage:
    """What came of one report."""

    draft: Draft
    case_file: Path
    reported: RunResult
    """The run on the reporter's versions, or on the one stack that the user named."""
    newest: RunResult | None
    packages: list[str]
    """The packages that the case names."""
    newest_obstacle: str | None = None
    """Why the case could not be run on the newest versions, such as a model that they no longer have."""

    def versions(self, result: RunResult) -> dict[str, str]:
        """Return the versions of those packages that the ranks of a run imported. It is empty if none ran."""
        environments = list(result.details.environments.values())[:1]
        installed = {package_name(name): version for ran in environments for name, version in ran.packages.items()}
        return {name: installed[name] for name in self.packages if name in installed}


def triage(draft: Draft, name: str, index: ReleaseIndex, stack: str | None, trust: bool, out: Path | None) -> Triage:
    """Write a draft into a new run folder and run it. With `stack`, only that shipped stack is run."""
    case = dict(draft.case)
    if trust:
        case.pop("sandbox", None)
    if case.get("sandbox") and (reason := missing_sandbox()):
        raise CannotRun(f"the report's script is a stranger's code, and {reason}. With --trust it runs without one")
    if stack:
        case = _on_shipped_stack(case, stack)
    folder = claim_folder(out, name)
    case_file = folder / DRAFT_FOLDER / f"{name}.yaml"
    for file, text in (case.pop("texts", {}) if draft.runnable else {case["workload"]: WORKLOAD_TEMPLATE}).items():
        write_text(case_file.with_name(file), text)
    reported = _run(replace(draft, case=case), case_file, folder)
    # Having seen the bug at this scale is what lets a pass count. A listing that changes says nothing about the bug.
    if reported.verdict.status == "reproduced" and not is_generated_code(case["bug"].get("prints", [])):
        case["bug"] = case["bug"] | {"shows_at": [reported.verdict.scale]}
        write_text(case_file, format_draft(replace(draft, case=case)))
    newest, obstacle = None, None
    if draft.runnable and not stack and (newest_case := _on_newest_versions(case, index))["stack"] != case["stack"]:
        file = case_file.with_name(f"{name}-{NEWEST}.yaml")
        try:
            newest = _run(Draft(newest_case, [], runnable=True), file, claim_folder(folder / NEWEST, name))
        except (BadInput, CannotRun) as error:  # The verdict on the reporter's versions still deserves its reply.
            obstacle = str(error).replace(str(file), file.name)
    return Triage(draft, case_file, reported, newest, _packages(case), obstacle)


def _run(draft: Draft, file: Path, folder: Path) -> RunResult:
    write_text(file, format_draft(draft))
    plan = make_plan(RunOptions(str(file)), this_machine())
    return run_case(plan if draft.runnable else plan.skipping(NO_COMMAND), folder)


def _packages(case: dict[str, Any]) -> list[str]:
    stack = case["stack"]
    return list(map(package_name, shipped_stack(stack).spec.packages if isinstance(stack, str) else stack["packages"]))


def _on_shipped_stack(case: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the case on a shipped stack, to which any package is added that the script needs and the stack lacks."""
    try:
        stack = shipped_stack(name)
    except ValueError as error:
        raise BadInput(f"--stack: {error}") from None
    lock, case = committed_lock(stack), {key: value for key, value in case.items() if key != "pins"}
    if lock and set(_packages(case)) <= lock.versions().keys():
        return case | {"stack": name}
    return case | {"stack": _inline_stack(_packages(case), pinned_versions_of(stack.spec), stack.spec.as_of)}


def _on_newest_versions(case: dict[str, Any], index: ReleaseIndex) -> dict[str, Any]:
    """Return the case on today's packages. Thunder and LitGPT only work together as in the newest shipped stack."""
    name, packages = list(index.stacks)[-1], _packages(case)
    if index.releases.keys() & packages != {"torch"}:
        return _on_shipped_stack(case, name)
    return {key: value for key, value in case.items() if key != "pins"} | {
        "stack": _inline_stack(packages, {}, date.today())
    }


def _inline_stack(packages: list[str], versions: dict[str, str], day: date) -> dict[str, Any]:
    requirements = [f"{name}=={versions[name]}" if name in versions else name for name in packages]
    return {"as_of": day, "packages": requirements, **python_range(day), "wheels_only": True}
