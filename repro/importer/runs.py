"""The runs of the benchmark that a report's commands stand for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from repro.importer import topology
from repro.importer.arguments import flag_named, kept_variables, stated_flags, typed_flags
from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.shell import Command, commands_in
from repro.importer.statements import statements_in

MOST_RUNS = 24
_VARIABLE = re.compile(r"(?:--env=|--export=(?:ALL,)?|ALL,)?([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Run:
    flags: dict[str, Any]
    """With `model_name`, if the command has it."""
    env: dict[str, str]
    nodes: int
    gpus_per_node: int
    line: int

    @property
    def compile(self) -> str:
        return str(self.flags.get("compile", "eager"))

    @property
    def family(self) -> str:
        return self.compile if self.compile in ("eager", "inductor") else "thunder"

    @property
    def setup(self) -> dict[str, Any]:
        """All that tells it from another run, in one mapping."""
        variables = {f"${name}": value for name, value in self.env.items()}
        return (
            self.flags | {"compile": self.compile, "nodes": self.nodes, "gpus_per_node": self.gpus_per_node} | variables
        )

    def but(self, **flags: Any) -> "Run":
        """None removes a flag."""
        return replace(self, flags={name: value for name, value in (self.flags | flags).items() if value is not None})


@dataclass(frozen=True)
class Found:
    runs: list[Run]
    scripts: list[str]
    """Other Python files that the report runs."""
    prose: list[Line]
    """With the commands taken out."""


def find_runs(lines: list[Line], questions: Questions) -> Found:
    commands = commands_in(list(statements_in(lines)), questions)
    if not any(_benchmark(each.words) is not None for each in commands):
        commands += commands_in(list(statements_in(lines, root_prompts=True)), questions)
    scripts = [
        word for each in commands if _benchmark(each.words) is None for word in each.words if word.endswith(".py")
    ]
    ours = [(each, at) for each in commands if (at := _benchmark(each.words)) is not None]
    ours = [(each, at) for each, at in ours if any(word.startswith("--") for word in each.words[at:])] or ours
    prose = [
        replace(each, text=re.sub(r"(?<![\w-])--[\w-]+(?:[= ][^\s`]+)?", " ", each.text))
        for each in lines
        if not each.is_code
    ]
    headers, elsewhere = topology.in_headers(lines, questions), list(topology.in_prose(prose))
    outside = _of_containers(commands)
    runs = (
        run
        for each, at in ours
        for run in _runs(replace(each, env=outside | each.env), at, headers, elsewhere, questions)
    )
    found = list(islice(runs, MOST_RUNS + 1))
    if found[MOST_RUNS:]:
        questions.ask(f"only the first {MOST_RUNS} commands were read", found[-1].line)
    return Found(found[:MOST_RUNS], list(dict.fromkeys(scripts)), prose)


def _benchmark(words: list[str]) -> int | None:
    """Where its script stands. A copy under another name is known by its flags."""
    for index, word in enumerate(words):
        if re.search(r"benchmark_litgpt[\w.]{0,20}$", word):
            return index
        if word.endswith(".py") or (word.startswith("$") and words[index + 1 : index + 2] == ["--model_name"]):
            names = {
                name for each in words[index:] if each.startswith("--") for name in flag_named(each.partition("=")[0])
            }
            return index if "model_name" in names and names & {"compile", "distributed_mode"} else None
    return None


def _of_containers(commands: list[Command]) -> dict[str, str]:
    """The variables of a container that the report starts first, to type the commands into."""
    started = (
        each.words for each in commands if each.words[:2] == ["docker", "run"] and _benchmark(each.words) is None
    )
    return _variables(next(started, []))


def _variables(words: list[str]) -> dict[str, str]:
    return {found[1]: found[2] for word in words if (found := _VARIABLE.fullmatch(word)) and found[1].isupper()}


def _runs(
    command: Command,
    at: int,
    headers: list[topology.Statement],
    elsewhere: list[topology.Statement],
    questions: Questions,
) -> Iterator[Run]:
    launcher, script, line = command.words[:at], command.words[at], command.at.number
    if "benchmark_litgpt" not in script:
        questions.ask(
            f"is {script} a copy of benchmark_litgpt.py? The draft has its flags, and none of its changes", line
        )
    words = [each if command.at.is_code else each.rstrip(".,:") or each for each in command.words[at + 1 :]]
    stated = stated_flags(words, line, questions)
    env = kept_variables(command.env | _variables(launcher), line, questions)
    # Of several job scripts, the one that the command stands in.
    own = [each for each in reversed(headers) if each.line <= line] or headers
    if own and own[0].block != command.at.block and "srun" not in launcher:
        questions.ask("do the #SBATCH headers go with this command? The draft takes it that they do", line)
    nearest = {each.source: each for each in reversed(own)}
    sizes = topology.in_options(launcher, line, questions) + list(nearest.values())
    choices = [value[1:-1].split(",") if re.fullmatch(r"\{.*,.*\}", value) else [value] for value in stated.values()]
    for values in product(*choices):
        flags = typed_flags(dict(zip(stated, map(str.strip, values), strict=True)), line, questions)
        distributed = flags.get("distributed_mode", "none") != "none"
        yield Run(flags, env, *topology.settle(launcher, sizes, elsewhere, distributed, line, questions), line)
