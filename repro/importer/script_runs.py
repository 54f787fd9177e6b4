"""Works out how a reporter's script is run: its name, its arguments and its number of ranks, for each command."""

import ast
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from repro.importer.outcomes import StatedOutcome, stated_outcome
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.runs import assigned_variables, prose_of, safe_variables
from repro.importer.script_source import ReportedScript, argument
from repro.importer.shell import ShellCommand, find_commands
from repro.importer.topology import hints_in_options, hints_in_prose
from repro.utils.text import listing

ACCELERATE_CALLS = ("Accelerator", "PartialState")
"""The calls with which Accelerate joins the launcher's ranks, and takes a GPU if there is one."""
_MAX_COMMANDS = 8
_MAX_RANKS = 16
_DEFAULT_NAME = "script.py"
_OTHER_FILES = ("collect_env.py", "setup.py")
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.(run|launch)|srun|mpirun|mpiexec|accelerate")
_PLAIN_ACCELERATE_OPTIONS = re.compile(r"--(num.processes|num.machines|multi.gpu|main.process.\w+|mixed.precision)")
_SPAWNING_CALLS = ("spawn", "start_processes", "Process", "Trainer", "Fabric")


@dataclass(frozen=True)
class ScriptRun:
    """One way to run the script, which becomes a variant of the draft."""

    arguments: list[str]
    ranks: int
    env: dict[str, str]
    outcome: StatedOutcome | None = field(default=None, compare=False)


def find_script_runs(script: ReportedScript, lines: list[Line], questions: Questions) -> tuple[str, list[ScriptRun]]:
    """Return the name of the script's file, and the different commands that run it. There is always one."""
    commands = [(command, index) for command in _commands(script, lines, questions) if (index := _file_index(command))]
    names = Counter(PurePosixPath(command.words[index]).name for command, index in commands)
    name = next((name for name, _ in names.most_common() if re.fullmatch(r"\w[\w.+-]{0,90}", name)), _DEFAULT_NAME)
    runs: list[ScriptRun] = []
    for command, index in commands:
        if PurePosixPath(command.words[index]).name == name and len(runs) < _MAX_COMMANDS:
            run = _run_of(command, index, script, lines, questions)
            if run not in runs:
                runs.append(run)
            elif run.outcome:
                runs[runs.index(run)] = run
    return name, runs or [ScriptRun([], _unstated_ranks(script, lines, questions, has_launcher=False), {})]


def visible_gpus(script: ReportedScript, lines: list[Line]) -> int:
    """Return how many GPUs a script must see that spawns its own ranks or names its devices."""
    named = [int(index) + 1 for index in re.findall(r"cuda:(\d)\b", script.text)]
    named += map(int, re.findall(r"device_count\(\) *(?:>=|==|<) *(\d\d?)\b", script.text))
    if script.calls(*_SPAWNING_CALLS):
        stated = (argument(call, 9, name) for call in script.calls(*_SPAWNING_CALLS) for name in ("nprocs", "devices"))
        named.append(next(filter(None, map(script.integer, stated)), None) or _stated_ranks(script, lines) or 2)
    return min(_MAX_RANKS, max([1, *named]))


def _commands(script: ReportedScript, lines: list[Line], questions: Questions) -> list[ShellCommand]:
    """Return the commands of the report, with those in the script's comments and docstrings."""
    nodes = (node for node in ast.walk(script.tree) if isinstance(node, ast.Expr))
    docstrings = [node for node in nodes if isinstance(node.value, ast.Constant)]
    offset = script.line_numbers[0] - 1
    in_docstring = {offset + row for node in docstrings for row in range(node.lineno, (node.end_lineno or 0) + 1)}
    texts = []
    for line in lines:
        if line.number not in script.line_numbers:
            texts.append(line)
        elif line.number in in_docstring or line.text.lstrip().startswith("#"):
            texts.append(replace(line, text=line.text.strip().lstrip("# ").replace('"""', "").replace("`", " ")))
    return find_commands(texts, questions)


def _file_index(command: ShellCommand) -> int | None:
    """Return the index of the Python file that a command runs, if it runs one that could be the script."""
    for index, word in enumerate(command.words):
        if word.rstrip(".,").endswith(".py"):
            return index if PurePosixPath(word).name not in _OTHER_FILES and word.endswith(".py") else None
    return None


def _run_of(
    command: ShellCommand, index: int, script: ReportedScript, lines: list[Line], questions: Questions
) -> ScriptRun:
    launch_words, number = command.words[:index], command.line.number
    hints = {hint.quantity: hint.value for hint in reversed(hints_in_options(launch_words, number, questions))}
    ranks = hints.get("ranks") or hints.get("gpus_per_node", 0) * hints.get("nodes", 1)
    if not ranks:
        has_launcher = any(_LAUNCHERS.fullmatch(PurePosixPath(word).name) for word in launch_words)
        ranks = _unstated_ranks(script, lines, questions, has_launcher) if has_launcher else 1
    if hints.get("nodes", 1) > 1:
        questions.ask("does the bug need several nodes? The draft runs all the ranks on one", number)
    if ranks > _MAX_RANKS:
        questions.ask(f"does the bug need {ranks} ranks? The draft has {_MAX_RANKS}", number)
    env = safe_variables(command.env | assigned_variables(launch_words), number, questions)
    if "accelerate" in launch_words:
        env |= _accelerate_variables(launch_words[launch_words.index("accelerate") :], number, questions)
    outcome = None if number in script.line_numbers else stated_outcome(number, lines)
    return ScriptRun(command.words[index + 1 :], min(ranks, _MAX_RANKS), env, outcome)


def _accelerate_variables(words: list[str], line: int, questions: Questions) -> dict[str, str]:
    """Return the variables by which `accelerate launch` passes its options on, and ask about the other options."""
    options = [word.partition("=")[0] for word in words if word.startswith("--")]
    if others := [option for option in options if not _PLAIN_ACCELERATE_OPTIONS.fullmatch(option)]:
        questions.ask(f"does the bug need {listing(others[:5])} of accelerate launch? The draft runs without", line)
    precision = re.search(r"--mixed.precision[ =](bf16|fp16|fp8)\b", " ".join(words))
    return {"ACCELERATE_MIXED_PRECISION": precision[1]} if precision else {}


def _unstated_ranks(script: ReportedScript, lines: list[Line], questions: Questions, has_launcher: bool) -> int:
    """Return the number of ranks to start for a script that no command gives one for."""
    starts = script.calls("init_process_group")
    sets_own_rank = any(script.integer(argument(call, 4, "rank")) is not None for call in starts)
    sets_own_rank |= bool(re.search(r"""environ\[["']RANK["']\] *=[^=]""", script.text))
    is_distributed = starts or script.calls(
        "init_device_mesh", "DeviceMesh", *(ACCELERATE_CALLS if has_launcher else ())
    )
    if sets_own_rank or not is_distributed or script.calls("spawn", "start_processes", "Process"):
        return 1
    if stated := _stated_ranks(script, lines):
        return min(stated, _MAX_RANKS)
    questions.ask("how many ranks did the script run on? The draft has 2")
    return 2


def _stated_ranks(script: ReportedScript, lines: list[Line]) -> int | None:
    """Return the number of ranks that a device mesh, a constant or a sentence gives."""
    for call in script.calls("init_device_mesh"):
        sizes = [script.integer(size) or 0 for size in getattr(argument(call, 1, "mesh_shape"), "elts", [])]
        if sizes and min(sizes) > 0:
            return math.prod(sizes)
    constants = (script.integer(ast.Name(name)) for name in ("world_size", "WORLD_SIZE"))
    in_prose = (hint.value for hint in hints_in_prose(prose_of(lines)) if hint.quantity == "ranks" and hint.value > 1)
    return next(filter(None, constants), None) or next(in_prose, None)
