"""Puts together the draft case of a report.

The text of a draft.
"""

import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from repro.case.write import case_text
from repro.importer import claims
from repro.importer.build_case import Body
from repro.importer.environment import ask_about_versions, environment_of
from repro.importer.lines import Line, lines_of
from repro.importer.questions import Questions, one_line
from repro.importer.release_index import ReleaseIndex
from repro.importer.report import Report
from repro.importer.runs import Found, find_runs
from repro.importer.symptoms import Symptoms, symptoms_of
from repro.stack.spec import StackSpec
from repro.utils.schema import FORMAT


@dataclass(frozen=True)
class Draft:
    case: dict[str, Any]
    questions: list[str]
    runnable: bool
    """If not, `case` is the skeleton of one with a workload."""


def draft_of(report: Report, day: date | None, known: ReleaseIndex) -> Draft:
    questions, everything = Questions(), lines_of(report.text)
    lines = [each for each in everything if each.number < (report.comments_from or each.number + 1)]
    comments, found = everything[len(lines) :], find_runs(lines, questions)
    symptoms = symptoms_of(lines, found.prose, questions)
    if comments and found.runs:
        questions.ask("do the comments add anything? The draft goes by the issue's own text", comments[0].number)
    elif comments:
        found = find_runs(everything, questions)
    environment = environment_of(lines, day, report.filed, known.releases, _with_the_models(known, found), questions)
    ask_about_versions(comments, questions)
    case = {"format": FORMAT, "title": _title(lines), **({"issue": report.url} if report.url else {})}
    case |= {"date": environment.day, "stack": environment.stack}
    if not found.runs:
        return Draft(case | _skeleton(found, symptoms, questions), questions.listed(), False)
    body = Body(lines, found, symptoms, environment, known, questions).keys()
    return Draft(case | body, questions.listed(), True)


def _with_the_models(known: ReleaseIndex, found: Found) -> dict[str, StackSpec]:
    """The shipped stacks up to the last whose LitGPT has the report's models: it has dropped some over time."""
    models = {run.flags["model_name"].rpartition("/")[2].lower() for run in found.runs if "model_name" in run.flags}
    fitting = [
        index
        for index, each in enumerate(known.shipped_catalogues)
        if each and models <= set(map(str.lower, each.models))
    ]
    return dict(list(known.stacks.items())[: fitting[-1] + 1]) if fitting else known.stacks


def _title(lines: list[Line]) -> str:
    first = lines[0] if lines else Line(0, "", True)
    is_title = not (first.is_code or first.text.startswith(("#", "$")) or re.search(r"--\w|\w=", first.text))
    return (is_title and one_line(first.text.removeprefix("title:"), 200)) or "An imported report"


def _skeleton(found: Found, symptoms: Symptoms, questions: Questions) -> dict[str, Any]:
    for script in found.scripts[:1]:
        questions.ask(f"is {script} at hand? To judge a crash, `script:` runs it unchanged in place of a workload")
    checks = claims.checks_for(symptoms, False)
    keys = {
        "nodes": 1,
        "gpus_per_node": 1,
        "workload": "bug.py",
        "flags": {"max_iters": 3},
        "variants": {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}},
        "invariants": claims.invariants_of(checks),
    }
    bug = claims.bug_of(symptoms, checks, [], [], lambda _: {}, questions)
    return keys | ({"bug": bug} if bug else {})


NO_COMMAND = "no command of benchmark_litgpt.py was found, so there is nothing to run yet"
_WORKLOAD = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)  # The modules of the report.

    def forward(self, inputs):
        return self.layer(inputs).square().mean()  # A scalar loss.


def build_model():
    return Model()


def make_batch(generator):
    return (torch.randn(8, 16, generator=generator),)
"""


def draft_text(draft: Draft) -> str:
    comments = ["A draft by `repro import`." if draft.runnable else f"A skeleton by `repro import`: {NO_COMMAND}."]
    comments += ["Open questions:"] * bool(draft.questions) + [f"- {each}" for each in draft.questions]
    text = case_text(draft.case, comments)
    if draft.runnable:
        return text
    python = "".join(f"# {line}".rstrip() + "\n" for line in _WORKLOAD.splitlines())
    return f"{text}\n# Save this beside the case as {draft.case['workload']}, with the report's model:\n#\n{python}"
