"""Turns the commands of a report into runs of Thunder's `benchmark_litgpt.py`.

A run has the flags and environment variables of its command, as far as a case can take them, and a topology.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import islice, product
from typing import Any

from pydantic import ValidationError

from repro.case.flags import REFUSED, Flags
from repro.case.schema import LAUNCHER_VARIABLES
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.shell import ShellCommand, find_commands
from repro.importer.topology import TopologyHint, choose_topology, hints_in_headers, hints_in_options, hints_in_prose
from repro.protocol.io import names_a_secret

_MAX_RUNS = 24
_MAX_VARIABLES = 20
_MAX_FLAG_VALUES = {"n_layers": 4096, "block_size": 2**24}
_FLAG_NAMES = list(Flags.model_fields)
_FLAG_WITH_VALUE = re.compile(r"(?<![\w-])--[\w-]+(?:[= ][^\s`]+)?")
_ASSIGNMENT = re.compile(r"(?:--env=|--export=(?:ALL,)?|ALL,)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MACHINE_VARIABLE = re.compile(
    r"(LD|SLURM|BASH|UV|PIP)_.*|PYTHON(?!HASHSEED|UNBUFFERED).*|.*PATH|HOME|CC|CXX|ENV|CUDA_VISIBLE_DEVICES|NODE_RANK|.*_IFNAME"
)
"""Matches the variables that describe the reporter's machine, or that can make a process load other code."""


@dataclass(frozen=True)
class Run:
    """One run of the benchmark, which becomes a variant of the draft."""

    flags: dict[str, Any]
    """The flags that the command gives, including `model_name`."""
    env: dict[str, str]
    nodes: int
    gpus_per_node: int
    line: int
    """The number of the line on which its command begins."""

    @property
    def compile_flag(self) -> str:
        """The value of `--compile`, as the report spells it."""
        return str(self.flags.get("compile", "eager"))

    @property
    def compiler(self) -> str:
        """One of `eager`, `inductor` and `thunder`, whichever executors the flag adds."""
        return self.compile_flag if self.compile_flag in ("eager", "inductor") else "thunder"

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that tells this run from another, in one mapping. A variable's key begins with `$`."""
        explicit = {"compile": self.compile_flag, "nodes": self.nodes, "gpus_per_node": self.gpus_per_node}
        return self.flags | explicit | {f"${name}": value for name, value in self.env.items()}

    def with_flags(self, **flags: Any) -> "Run":
        """Return a copy with these flags changed. A value of None removes a flag."""
        return replace(self, flags={name: value for name, value in (self.flags | flags).items() if value is not None})


def prose_of(lines: list[Line]) -> list[Line]:
    """Return the lines that are not code, without flags and their values, which could be mistaken for words."""
    return [replace(line, text=_FLAG_WITH_VALUE.sub(" ", line.text)) for line in lines if not line.is_code]


def find_runs(lines: list[Line], questions: Questions) -> tuple[list[Run], list[str]]:
    """Return the runs of the benchmark in the lines, and the other Python files that their commands run."""
    commands = find_commands(lines, questions)
    if all(_script_index(command) is None for command in commands):
        commands += find_commands(lines, questions, root_prompts=True)
    benchmarks = [(command, index) for command in commands if (index := _script_index(command)) is not None]
    others = [command for command in commands if _script_index(command) is None]
    # Beside commands that have flags, one without any merely mentions the script.
    with_flags = [
        (command, index)
        for command, index in benchmarks
        if any(word.startswith("--") for word in command.words[index:])
    ]
    # A report may start a container first, and then type its commands into that.
    container = next((command.words for command in others if command.words[:2] == ["docker", "run"]), [])
    container_env = assigned_variables(container)
    headers, prose_hints = list(hints_in_headers(lines, questions)), list(hints_in_prose(prose_of(lines)))
    all_runs = (
        run
        for command, index in with_flags or benchmarks
        for run in _runs_of(replace(command, env=container_env | command.env), index, headers, prose_hints, questions)
    )
    runs = list(islice(all_runs, _MAX_RUNS))
    if first_unread := next(all_runs, None):
        questions.ask(f"only the first {_MAX_RUNS} commands were read", first_unread.line)
    return runs, [word for command in others for word in command.words if word.endswith(".py")]


def _script_index(command: ShellCommand) -> int | None:
    """Return the index of the word that names the benchmark, or None if the command runs something else.

    A copy of the benchmark under another name is recognised by its flags.
    """
    words = command.words
    for index, word in enumerate(words):
        if re.search(r"benchmark_litgpt[\w.]{0,20}$", word):
            return index
        if word.endswith(".py") or (word.startswith("$") and words[index + 1 : index + 2] == ["--model_name"]):
            options = [option.partition("=")[0] for option in words[index:] if option.startswith("--")]
            names = {name for option in options for name in matching_flags(option)}
            return index if "model_name" in names and names & {"compile", "distributed_mode"} else None
    return None


def _runs_of(
    command: ShellCommand,
    script_index: int,
    headers: list[TopologyHint],
    prose_hints: list[TopologyHint],
    questions: Questions,
) -> Iterator[Run]:
    """Yield the run of a command, or one run for each combination if it has values such as `{eager,thunder}`."""
    launch_words, line = command.words[:script_index], command.line.number
    script, *arguments = command.words[script_index:]
    if "benchmark_litgpt" not in script:
        questions.ask(f"is {script} a copy of benchmark_litgpt.py? The draft runs the original with its flags", line)
    if not command.line.is_code:  # The punctuation belongs to the sentence around the command.
        arguments = [word.rstrip(".,:") or word for word in arguments]
    flag_texts = _flag_texts(arguments, line, questions)
    env = safe_variables(command.env | assigned_variables(launch_words), line, questions)
    # If the report has several job scripts, the command stands in the one whose headers come last before it.
    nearest_first = [header for header in reversed(headers) if header.line <= line] or headers
    if nearest_first and nearest_first[0].block != command.line.block and "srun" not in launch_words:
        questions.ask("do the #SBATCH headers go with this command? The draft assumes that they do", line)
    nearest_by_option = {header.source: header for header in reversed(nearest_first)}
    hints = [*hints_in_options(launch_words, line, questions), *nearest_by_option.values()]
    choices = [text[1:-1].split(",") if re.fullmatch(r"\{.*,.*\}", text) else [text] for text in flag_texts.values()]
    for texts in product(*choices):
        flags = parse_flags(dict(zip(flag_texts, map(str.strip, texts), strict=True)), line, questions)
        is_distributed = flags.get("distributed_mode", "none") != "none"
        nodes, gpus_per_node = choose_topology(launch_words, hints, prose_hints, is_distributed, line, questions)
        yield Run(flags, env, nodes, gpus_per_node, line)


def matching_flags(option: str) -> list[str]:
    """Return the names of the flags that an option could mean. It may be abbreviated, as argparse allows."""
    name = option.lstrip("-").replace("-", "_")
    name = Flags.aliases.get(name, name)
    return [name] if name in _FLAG_NAMES else [flag for flag in _FLAG_NAMES if name and flag.startswith(name)]


def _flag_texts(arguments: list[str], line: int, questions: Questions) -> dict[str, str]:
    """Return the text that the arguments give for each known flag, by the flag's full name."""
    texts: dict[str, str] = {}
    for index, (option, text) in enumerate(_options_with_values(arguments, line, questions)):
        names = matching_flags(option)
        if not names:
            # Looking for a similar name is slow, so it stops once a command has more options than there are flags.
            candidates = _FLAG_NAMES if index < len(_FLAG_NAMES) else []
            similar = get_close_matches(option[:60].lstrip("-"), candidates, n=1, cutoff=0.8)
            suggestion = f"; did the report mean --{similar[0]}?" if similar else ""
            questions.ask(f"the flag {option} is unknown, so it is left out{suggestion}", line)
        elif len(names) > 1:
            questions.ask(f"{option} could be {' or '.join(names)}, so it is left out", line)
        else:
            if texts.get(names[0], text) != text:
                questions.ask(f"{option} is given twice; the draft has the last value, {text}", line)
            texts[names[0]] = text
    return texts


def _options_with_values(arguments: list[str], line: int, questions: Questions) -> Iterator[tuple[str, str]]:
    """Yield each option with its value, which is "true" if it has none. Ask about the words that are neither."""
    stray_words, index = [], 0
    while index < len(arguments):
        option, equals, value = arguments[index].partition("=")
        index += 1
        if not re.match(r"--?[A-Za-z]", option):
            stray_words.append(arguments[index - 1])
        elif equals:
            yield option, value
        elif index < len(arguments) and not arguments[index].startswith("--"):
            yield option, arguments[index]
            index += 1
        else:
            yield option, "true"
    if stray_words:
        questions.ask(f"these words of the command are left out: {' '.join(stray_words)}", line)


def parse_flags(texts: dict[str, str], line: int, questions: Questions) -> dict[str, Any]:
    """Convert the text of each flag to its type. Leave out, and ask about, the flags that a case would refuse."""
    flags = {}
    for name, text in texts.items():
        if text == "None":
            continue
        try:
            if "$" in text or not 0 < len(text) <= 200 or (text == "true" and name in ("model_name", "compile")):
                raise ValueError("the report does not give its value")
            value = getattr(Flags.model_validate({name: text}), name)
            if isinstance(value, int) and value > _MAX_FLAG_VALUES.get(name, 2**63):
                raise ValueError("the value is too large")
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            questions.ask(f"--{name} {text} is left out: {reason}", line)
            continue
        if name not in REFUSED:  # Such a flag got here only because it has its default value.
            flags[name] = value
    return flags


def assigned_variables(words: list[str]) -> dict[str, str]:
    """Return the variables that words such as `A=1` and `--env=A=1` set."""
    return {match[1]: match[2] for word in words if (match := _ASSIGNMENT.fullmatch(word)) and match[1].isupper()}


def safe_variables(variables: dict[str, str], line: int, questions: Questions) -> dict[str, str]:
    """Return the variables that the draft may keep, and ask about the others.

    The user will run the draft, so it must not have a variable that could make a rank load a stranger's code.
    """
    safe: dict[str, str] = {}
    for name, value in variables.items():
        if name in LAUNCHER_VARIABLES:
            continue
        if names_a_secret(name):
            reason = "it looks like a secret"
        elif "$" in value or "`" in value:
            reason = "the report does not give its value"
        elif _MACHINE_VARIABLE.fullmatch(name) or not re.fullmatch(r"[\w,:=+. -]{0,200}", value):
            reason = "it is specific to the reporter's machine"
        elif len(safe) >= _MAX_VARIABLES or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
            reason = f"a draft takes at most {_MAX_VARIABLES} variables, and only those with ordinary names"
        else:
            safe[name] = value
            continue
        questions.ask(f"the variable {name} is left out: {reason}", line)
    return safe
