"""Reviews the flags of the draft's runs, against what a case accepts and against the rest of the report.

`FlagFixer` changes a run until it is valid. `ask_about_mentions` asks about the flags, variables and commands that the
report mentions outside its commands, since the draft may lack them or have them wrongly.
"""

import re
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches

from repro.case.flags import REFUSED, Flags
from repro.case.resolve_flags import FlagError, ResolvedFlags, resolve_flags
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.runs import Run, parse_flags
from repro.models.litgpt.catalogue import Catalogue
from repro.protocol.io import recorded_variables

_DEFAULT_MODEL = "Llama-2-7b-hf"
_MENTIONED_FLAG = re.compile(r"(?<![\w-])--([a-z_-]{4,50})(?:[= ]([\w.+/-]{0,60}\w))?")
_MENTIONED_VARIABLE = re.compile(r"(?<![\w$])([A-Z][A-Z0-9_]{2,63})=([\w,:.+-]{0,60}\w)")
_MAX_MENTIONS = 200


@dataclass(frozen=True)
class FlagFixer:
    """Changes runs so that a case accepts them, and asks about every change."""

    day: date
    """The date of the draft, which decides what the flags mean."""
    catalogue: Catalogue | None
    """The model configs of the draft's LitGPT version, if they are known."""
    questions: Questions

    def fix(self, run: Run) -> Run:
        """Return the run with a model that LitGPT has, and with flags that are valid together."""
        run = self._with_known_model(run)
        while True:  # This ends, because every round removes a flag or simplifies its value.
            try:
                self.resolve(run)
                return run
            except FlagError as error:
                name = next(flag for flag in error.flags if flag in run.flags)
                simpler = _simpler_value(name, str(run.flags[name]))
                change = f"has {simpler}" if simpler else "leaves it out"
                question = f"--{name} {run.flags[name]}: {error}. For {run.compiler}, the draft {change}"
                self.questions.ask(question, run.line)
                run = run.with_flags(**{name: simpler})

    def resolve(self, run: Run) -> ResolvedFlags:
        """Return what the run's flags mean on the draft's date, or raise `FlagError`."""
        return resolve_flags(Flags.model_validate(run.flags), self.day, run.nodes, run.gpus_per_node, False, False)

    def _with_known_model(self, run: Run) -> Run:
        stated = run.flags.get("model_name")
        if stated is None:
            self.questions.ask(f"which model ran? The draft has the benchmark's default, {_DEFAULT_MODEL}", run.line)
        name = stated or _DEFAULT_MODEL
        if self.catalogue:
            try:
                name = self.catalogue.find(name)
            except ValueError:
                name = get_close_matches(name[:60], self.catalogue.models, n=1, cutoff=0)[0]
                problem = f"LitGPT {self.catalogue.litgpt} has no model {stated or _DEFAULT_MODEL}"
                self.questions.ask(f"{problem}; the draft has the nearest name, {name}", run.line)
        return run.with_flags(model_name=name)


def _simpler_value(flag: str, value: str) -> str | None:
    """Return the nearest simpler value for a flag that was refused, or None if the flag has to be dropped."""
    if flag == "distributed_mode":
        return "fsdp" if value == "fsdp2" else None
    if flag == "shard_mode":
        return value.removeprefix("hybrid_") if value.startswith("hybrid_") else None
    if flag != "compile":
        return None
    value = value.lower().replace("fx", "dynamo")
    if "thunder" not in value:
        return "inductor" if re.search(r"inductor|compile", value) else None
    fuser = "inductor_cat" if "inductor_cat" in value else "inductor"
    return "_".join(word for word in ("thunder", "dynamo", fuser, "cudnn") if word in value)


def ask_about_mentions(lines: list[Line], runs: list[Run], questions: Questions) -> None:
    """Ask about whatever the lines mention that may belong to a run, or may be wrongly part of one."""
    run_lines = {run.line for run in runs}
    block_of = {line.number: line.block for line in lines}
    command_blocks = {block_of.get(number) for number in run_lines}
    draft_variables = {name for run in runs for name in run.env}
    mentioned_flags: dict[tuple[str, str], int] = {}
    for line in lines:
        is_near_command = line.block in command_blocks
        if not (line.is_code and is_near_command):
            for option, text in _MENTIONED_FLAG.findall(line.text):
                name = option.replace("-", "_")
                if name in Flags.model_fields and name not in REFUSED:
                    mentioned_flags.setdefault((name, text), line.number)
        for name, value in _MENTIONED_VARIABLE.findall(line.text):
            if name in draft_variables and not is_near_command:
                questions.ask(f"{name} is set apart from the commands; does it apply? The draft has it", line.number)
            elif name not in draft_variables and recorded_variables({name: value}):
                questions.ask(f"does the bug need {name}={value}? The draft does not have it", line.number)
        if line.is_code and is_near_command and re.match(r"\s*(if|case) ", line.text):
            questions.ask("conditions are not evaluated: the draft has the last value of each variable", line.number)
        if line.is_code and line.number not in run_lines and re.match(r"\s*# .*benchmark_litgpt.* --", line.text):
            questions.ask("is this command commented out, or after a root prompt? It is left out", line.number)
    for (name, text), number in list(mentioned_flags.items())[:_MAX_MENTIONS]:
        if name == "compile" and not re.search("thunder|inductor|eager", text):
            continue  # Other programs have a --compile too.
        flag = parse_flags({name: text}, number, Questions())
        if not any(name in run.flags and flag.items() <= run.flags.items() for run in runs):
            mention = f"--{name} {text}".strip()
            questions.ask(f"does the bug need {mention}? No command has it, so the draft does not either", number)
