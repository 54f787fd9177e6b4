"""Asks about flags, variables and commands that a report mentions, and that the draft may have wrong or lack."""

import re

from repro.case.flags import REFUSED, Flags
from repro.importer.arguments import typed_flags
from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.runs import Run
from repro.protocol.io import recorded_variables

_FLAG = re.compile(r"(?<![\w-])--([a-z_-]{4,50})(?:[= ]([\w.+/-]{0,60}\w))?")
_VARIABLE = re.compile(r"(?<![\w$])([A-Z][A-Z0-9_]{2,63})=([\w,:.+-]{0,60}\w)")
_MOST = 200


def ask_about_mentions(lines: list[Line], runs: list[Run], questions: Questions) -> None:
    block_of = {each.number: each.block for each in lines}
    blocks = {block_of.get(each.line) for each in runs}
    flags: dict[tuple[str, str], int] = {}
    used = {each for run in runs for each in run.env}
    for line in lines:
        for word, value in _FLAG.findall(line.text) if line.block not in blocks or not line.is_code else ():
            flags.setdefault((word.replace("-", "_"), value), line.number)
        for name, value in _VARIABLE.findall(line.text):
            if name in used and line.block not in blocks:
                questions.ask(f"{name} is set apart from the commands; does it apply? The draft has it", line.number)
            elif name not in used and recorded_variables({name: value}):
                questions.ask(f"does the bug need {name}={value}? The draft does not have it", line.number)
        if line.is_code and line.block in blocks and re.match(r"\s*(if|case) ", line.text):
            questions.ask("conditions are not evaluated: the draft has the last value of each variable", line.number)
        if (
            line.is_code
            and re.match(r"\s*# .*benchmark_litgpt.* --", line.text)
            and all(e.line != line.number for e in runs)
        ):
            questions.ask("is this command commented out, or after a root prompt? It is left out", line.number)
    known = [(each, line) for each, line in flags.items() if each[0] in Flags.model_fields and each[0] not in REFUSED]
    for (name, value), number in known[:_MOST]:
        if name == "compile" and not re.search("thunder|inductor|eager", value):
            continue
        typed = typed_flags({name: value}, number, Questions())
        if all(name not in run.flags or not typed.items() <= run.flags.items() for run in runs):
            questions.ask(f"does the bug need {f'--{name} {value}'.strip()}? No command has it, nor the draft", number)
