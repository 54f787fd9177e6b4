"""Calls the stages of the importer in order, and prints the draft case that they give."""

import ast
import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from repro.case.write import case_text
from repro.importer import claims, variants
from repro.importer.claims import Symptoms
from repro.importer.environment import ReleaseIndex, ask_about_versions_in_comments, choose_environment, find_gpu_memory
from repro.importer.flag_review import FlagFixer, ask_about_mentions
from repro.importer.memory_figures import FigureMatcher, find_figures
from repro.importer.outcomes import stated_outcome
from repro.importer.questions import Questions, one_line
from repro.importer.report import Line, Report, split_lines
from repro.importer.resume_draft import is_about_resuming, resume_keys
from repro.importer.runs import Run, find_runs, prose_of
from repro.importer.script_draft import script_keys
from repro.importer.script_source import ReportedScript, find_script
from repro.importer.script_stack import script_stack
from repro.registry.checks import COMPLETES
from repro.utils.schema import FORMAT

NO_COMMAND = "no Python script and no command of benchmark_litgpt.py was found, so there is nothing to run yet"
_STEPS_FOR_PEAK = 3
"""The optimizer's state exists from step 2 on, and later steps only repeat that step's peak."""
WORKLOAD_TEMPLATE = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)  # Put the report's modules here.

    def forward(self, inputs):
        return self.layer(inputs).square().mean()  # Return a scalar loss.


def build_model():
    raise NotImplementedError("remove this line once Model is the report's model")
    return Model()


def make_batch(generator):
    return (torch.randn(8, 16, generator=generator),)
"""


@dataclass(frozen=True)
class Draft:
    """A case made from a report, with the questions that a person should answer before trusting its verdict."""

    case: dict[str, Any]
    questions: list[str]
    runnable: bool
    """The case has something to run. Otherwise it is a skeleton that lacks a workload."""


def make_draft(report: Report, day: date | None, index: ReleaseIndex) -> Draft:
    """Return the draft case of a report. `day` is the date that the user gave, if any."""
    questions = Questions()
    all_lines = split_lines(report.text)
    lines = [line for line in all_lines if not report.first_comment_line or line.number < report.first_comment_line]
    comments = all_lines[len(lines) :]
    runs, scripts = find_runs(lines, questions)
    case = {"format": FORMAT, "title": _title(split_lines(report.opening) or lines), "issue": report.url}
    if not runs and (draft := _script_draft(report, lines, comments, case, day, index)):
        return draft
    if not runs and is_about_resuming(lines):
        keys = resume_keys(lines, questions)
        stand_in = ReportedScript("", ast.parse("import torch"), range(0))
        case |= script_stack(stand_in, lines, day, report.filed, index, questions) | keys
        return Draft({key: value for key, value in case.items() if value}, questions.as_list(), runnable=True)
    prose = prose_of(lines)
    symptoms = claims.find_symptoms(lines, prose, questions)
    if comments and runs:
        questions.ask("do the comments add anything? The draft uses only the issue's own text", comments[0].number)
    elif comments:
        runs, scripts = find_runs(all_lines, questions)
        prose = prose_of(all_lines)
    models = [run.flags["model_name"] for run in runs if "model_name" in run.flags]
    is_about_memory = symptoms.is_about_memory(symptoms.checks)
    environment = choose_environment(
        lines, day, report.filed, index.limited_to_models(models), questions, is_about_memory
    )
    ask_about_versions_in_comments(comments, questions)
    case |= {"date": environment.day, "stack": environment.stack}
    if runs:
        fixer = FlagFixer(environment.day, index.catalogue(environment.versions["litgpt"]), questions)
        case |= _benchmark_keys(lines, prose, runs, symptoms, fixer, index, questions)
    else:
        case |= _skeleton_keys(scripts, symptoms, questions)
    return Draft({key: value for key, value in case.items() if value}, questions.as_list(), runnable=bool(runs))


def _script_draft(
    report: Report, lines: list[Line], comments: list[Line], case: dict[str, Any], day: date | None, index: ReleaseIndex
) -> Draft | None:
    """Return the draft of a report that has a script of its own, or None if it has none."""
    questions = Questions()
    script = find_script(report.text, lines, questions)
    if script is None and (script := (comments and find_script(report.text, comments, questions)) or None):
        questions.ask("does this script show the report's bug? It is from a comment", script.line_numbers[0])
        lines = [*lines, *(line for line in comments if line.number in script.line_numbers)]
    if script is None:
        return None
    case = (
        case | script_stack(script, lines, day, report.filed, index, questions) | script_keys(script, lines, questions)
    )
    return Draft({key: value for key, value in case.items() if value}, questions.as_list(), runnable=True)


def format_draft(draft: Draft) -> str:
    """Return a draft as YAML, with its questions in a comment at the top, and a skeleton's workload at the bottom."""
    comments = ["A draft by `repro import`." if draft.runnable else f"A skeleton by `repro import`: {NO_COMMAND}."]
    if draft.questions:
        comments += ["Open questions:", *(f"- {question}" for question in draft.questions)]
    text = case_text(draft.case, comments)
    if draft.runnable:
        return text
    workload = "".join(f"# {line}".rstrip() + "\n" for line in WORKLOAD_TEMPLATE.splitlines())
    return f"{text}\n# Save this beside the case as {draft.case['workload']}, with the report's model:\n#\n{workload}"


def _title(lines: list[Line]) -> str:
    """Return the first line of the report, unless it is code, a comment or a command."""
    text = lines[0].text if lines and not lines[0].is_code else ""
    is_title = not (text.startswith(("#", "$")) or re.search(r"(?:^|\s)(?:--\w|\w+=)", text))
    return (is_title and one_line(text.removeprefix("title:"), 200)) or "An imported report"


def _benchmark_keys(
    lines: list[Line],
    prose: list[Line],
    stated_runs: list[Run],
    symptoms: Symptoms,
    fixer: FlagFixer,
    index: ReleaseIndex,
    questions: Questions,
) -> dict[str, Any]:
    """Return the model, variants, invariants, figures and claims of a report that runs the benchmark."""
    commands = [fixer.fix(run) for run in stated_runs]
    commands += variants.implied_thunder_runs(lines, commands, fixer, questions)

    catalogues = [*index.shipped_catalogues, fixer.catalogue]
    models = [name for catalogue in catalogues if catalogue for name in catalogue.models]
    models += [run.flags["model_name"] for run in commands]
    matcher = FigureMatcher(commands, {name.lower(): name for name in models}, fixer, questions)
    peaks = matcher.match(find_figures(lines, symptoms.is_about_memory(symptoms.checks), questions))

    checks = claims.choose_checks(symptoms, has_memory_figures=bool(peaks))
    runs = [*commands, *(run for run, _ in peaks)]
    cells = variants.group_into_cells(runs, split_by_size=any(map(claims.needs_reference, checks)))
    prefers_inductor = variants.mentions_inductor(lines, prose)
    cells = [variants.with_reference(cell, prefers_inductor, fixer, questions) for cell in cells]
    cells = variants.without_lone_runs(cells, peaks, questions)
    if all(len(cell) == 1 for cell in cells):
        checks = claims.without_comparisons(checks, questions)

    outcomes = {run.line: stated_outcome(run.line, lines) for run in commands if symptoms.error and lines}
    failing = [run for cell in cells for run in cell[1:] if run in commands and outcomes.get(run.line) == "fails"]
    failing = failing if "works" in outcomes.values() else []  # Otherwise the words may be about all the commands.
    for cell in cells:
        if symptoms.error and len(cell) > 1 and cell[0] in commands and not failing:
            expectation = f"The draft expects any to fail but the reference, which has --compile {cell[0].compile_flag}"
            questions.ask(f"which command fails? {expectation}", cell[0].line)
        if any("rtol" in check.options for check in checks):  # Only checks that compare values take a tolerance.
            variants.ask_about_training_differences(cell, fixer, questions)
    ask_about_mentions(lines, [*stated_runs, *(run for cell in cells for run in cell)], questions)

    layout = variants.CaseLayout(cells, commands)
    over_memory_limit = [layout.locate(run) for run in claims.runs_over_memory_limit(cells, peaks)]
    bug = claims.write_bug(symptoms, checks, over_memory_limit, questions)
    if failing and "error" in bug:
        bug["violates"] = [{"check": COMPLETES.name, **layout.locate(run)} for run in failing]
    keys = layout.case_keys()
    states_steps = any(run.flags.keys() & {"max_iters", "warmup_iters"} for cell in cells for run in cell)
    if checks and all(check.limits_peak_memory for check in checks) and not (states_steps or symptoms.error):
        questions.ask(f"does the peak come late? The draft has {_STEPS_FOR_PEAK} steps, and not the benchmark's 45")
        keys = {"flags": {}} | keys | {"flags": keys.get("flags", {}) | {"max_iters": _STEPS_FOR_PEAK}}
    return {
        **dict.fromkeys(("nodes", "gpus_per_node", "model")),  # The layout fills these in. They are printed first.
        "gpu_memory": find_gpu_memory(lines, questions) if symptoms.is_about_memory(checks) else None,
        "start": "own",
        **keys,
        "invariants": claims.write_invariants(checks),
        "reported": [layout.locate(run) | {"peak_memory": size} for run, size in peaks],
        "bug": bug,
    }


def _skeleton_keys(scripts: list[str], symptoms: Symptoms, questions: Questions) -> dict[str, Any]:
    """Return the keys of a case that compares Thunder with eager on a workload that the user has yet to write."""
    if scripts:
        questions.ask(f"do you have {scripts[0]}? To judge a crash, `script:` runs it unchanged in place of a workload")
    checks = claims.choose_checks(symptoms, has_memory_figures=False)
    return {
        "nodes": 1,
        "gpus_per_node": 1,
        "workload": "bug.py",
        "flags": {"max_iters": 3},
        "variants": {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}},
        "invariants": claims.write_invariants(checks),
        "bug": claims.write_bug(symptoms, checks, [], questions),
    }
