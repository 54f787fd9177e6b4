"""Works out the number of nodes and of GPUs per node of a command.

A report can give hints in three places. In order of trust, they are the options of the command's launcher, the
`#SBATCH` headers of its job script, and the prose.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

from repro.importer.questions import Questions
from repro.importer.report import Line

Quantity = Literal["nodes", "gpus_per_node", "ranks"]
_DESCRIPTIONS: dict[Quantity, str] = {"nodes": "node count", "gpus_per_node": "GPUs per node", "ranks": "GPU count"}
_MAX_COUNT = 4096
_USUAL_GPUS_PER_NODE = 8

_TORCHRUN: dict[str, Quantity] = {"--nnodes": "nodes", "--nproc-per-node": "gpus_per_node"}
_SLURM: dict[str, Quantity] = {
    **dict.fromkeys(("-N", "--nodes"), "nodes"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node", "--gpus-per-node", "--gres"), "gpus_per_node"),
    **dict.fromkeys(("-n", "--ntasks", "-G", "--gpus"), "ranks"),
}
_MPI: dict[str, Quantity] = {"-np": "ranks", "-n": "ranks", "-N": "gpus_per_node", "-npernode": "gpus_per_node"}
_ACCELERATE: dict[str, Quantity] = {"--num-processes": "ranks", "--num-machines": "nodes"}
_OPTIONS_BY_PROGRAM = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCHRUN),
    **dict.fromkeys(("srun", "sbatch", "#SBATCH"), _SLURM),
    **dict.fromkeys(("mpirun", "mpiexec"), _MPI),
    "accelerate": _ACCELERATE,
}

_NUMBER_WORDS = {"single": 1, "one": 1, "two": 2, "three": 3, "four": 4, "six": 6, "eight": 8, "sixteen": 16}
_NUMBER = rf"\b(\d{{1,4}}|{'|'.join(_NUMBER_WORDS)})"
_GPU = r"(?:NVIDIA )?(?:GPU|G?[AHBV][12]00|L40S?)s?\b"
_PER_NODE = r"(?: GPUs)?(?: each| per node|/node| on each)"
_NODES = rf"{_NUMBER}[ -](?:DGX |{_GPU} )?nodes?\b"
_PHRASES: dict[str, tuple[Quantity, ...]] = {
    rf"{_NUMBER} ?x ?(\d{{1,2}})(?: ?x)? ?{_GPU}": ("nodes", "gpus_per_node"),  # 2x8 H100
    rf"{_NODES},? (?:x|of|with|each with) {_NUMBER}(?: ?x)? ?{_GPU}": ("nodes", "gpus_per_node"),  # 2 nodes of 8 GPUs
    _NODES: ("nodes",),  # two nodes
    rf"{_NUMBER}(?: ?x)? ?{_GPU}{_PER_NODE}": ("gpus_per_node",),  # 8 GPUs per node
    rf"(?<!/){_NUMBER}(?: ?x ?|[ -]){_GPU}": ("ranks",),  # 16 GPUs
}
"""Patterns for prose, with what each of their groups counts. Text that one matches is hidden from the later ones."""


@dataclass(frozen=True)
class TopologyHint:
    """One place where a report gives a number of nodes, GPUs per node or ranks."""

    quantity: Quantity
    value: int
    source: str
    """The option or the phrase that gives it, such as `srun --nodes`."""
    line: int
    counts_tasks: bool = False
    """It counts the tasks of Slurm or MPI. A task is a rank, unless it runs torchrun and so stands for a whole node."""
    block: int | None = None
    """For a `#SBATCH` header, the code block that it stands in."""


def hints_in_options(words: list[str], line: int, questions: Questions) -> list[TopologyHint]:
    """Return the hints in the words that come before a command's script, with the innermost launcher's first."""
    hints = []
    options: dict[str, Quantity] = {}
    program = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if (name := PurePosixPath(word).name) in _OPTIONS_BY_PROGRAM:
            program, options = name, _OPTIONS_BY_PROGRAM[name]
        key, equals, value = word.partition("=")
        key, value = key.replace("_", "-"), value if equals else following
        if attached := re.fullmatch(r"(-[NnG])(\d+)", key):
            key, value = attached.groups()
        if key == "--standalone" and options is _TORCHRUN:
            key, value = "--nnodes", "1"
        matches = [key] if key in options else [option for option in options if len(key) > 3 and option.startswith(key)]
        if len(matches) != 1 or (key == "--gres" and "gpu" not in value):
            continue
        # The value may have a prefix, as in gpu:h100:4, or be a range, as in 2:4, of which the lower end is taken.
        number = re.fullmatch(r"(?:[a-z]\w*:){0,2}(\d{1,4})([:-]\d+)?", value)
        is_usable = number is not None and 1 <= int(number[1]) <= _MAX_COUNT
        if not is_usable or (number and number[2]):
            questions.ask(f"{program} {key} {value} does not give a single usable number", line)
        if number and is_usable:
            quantity = options[matches[0]]
            counts_tasks = options in (_SLURM, _MPI) and quantity != "nodes" and not key.startswith(("-G", "--g"))
            hints.append(TopologyHint(quantity, int(number[1]), f"{program} {key}", line, counts_tasks))
    return hints[::-1]


def hints_in_headers(lines: list[Line], questions: Questions) -> Iterator[TopologyHint]:
    """Yield the hints in all `#SBATCH` headers."""
    for line in lines:
        if line.text.lstrip().startswith("#SBATCH"):
            for hint in hints_in_options(line.text.split(" #")[0].split(), line.number, questions):
                yield replace(hint, block=line.block)


def hints_in_prose(prose: list[Line]) -> Iterator[TopologyHint]:
    """Yield the hints in phrases such as "2 nodes with 8 H100"."""
    for line in prose:
        text = line.text
        if text.startswith(("|", "#SBATCH")):
            continue
        for pattern, quantities in _PHRASES.items():
            for match in re.finditer(pattern, text, re.IGNORECASE):
                for quantity, word in zip(quantities, match.groups(), strict=True):
                    value = int(word) if word.isdecimal() else _NUMBER_WORDS.get(word.lower(), 0)
                    if 1 <= value <= _MAX_COUNT:
                        yield TopologyHint(quantity, value, f"'{match[0]}'", line.number)
            text = re.sub(pattern, " ", text, flags=re.IGNORECASE)


def choose_topology(
    launch_words: list[str],
    command_hints: list[TopologyHint],
    prose_hints: list[TopologyHint],
    is_distributed: bool,
    line: int,
    questions: Questions,
) -> tuple[int, int]:
    """Return a command's nodes and GPUs per node, and ask about every guess and every hint that disagrees.

    `command_hints` come from the command and its job script, and take precedence over `prose_hints`.
    """
    uses_torchrun = any(_OPTIONS_BY_PROGRAM.get(PurePosixPath(word).name) is _TORCHRUN for word in launch_words)
    command_hints = [hint for hint in command_hints if not (hint.counts_tasks and uses_torchrun)]
    if not is_distributed and not command_hints:
        return 1, 1
    # Prose that mentions one GPU describes the run with which the reporter compares the distributed one.
    hints = [*command_hints, *(hint for hint in prose_hints if (hint.quantity, hint.value) != ("ranks", 1))]
    tasks_first = sorted(hints, key=lambda hint: not hint.counts_tasks)
    best = {hint.quantity: hint for hint in reversed(tasks_first)}
    nodes, gpus, ranks = (best[quantity].value if quantity in best else 0 for quantity in _DESCRIPTIONS)
    if nodes and ranks and best["ranks"].counts_tasks and not (gpus and best["gpus_per_node"].counts_tasks):
        gpus = 0  # Each task is a rank, however many GPUs the job holds.
    if not gpus and ranks and ranks % (nodes or 1) == 0 and (nodes or ranks <= _USUAL_GPUS_PER_NODE):
        gpus = ranks // (nodes or 1)
    if not gpus and is_distributed:
        gpus = _USUAL_GPUS_PER_NODE
        questions.ask(f"how many GPUs does a node have? The draft has gpus_per_node: {gpus}", line)
    gpus = gpus or 1
    if not nodes:
        # When no scheduler starts it, torchrun runs on one node by default.
        only_torchrun = uses_torchrun and all(hint.source.startswith("torch") for hint in command_hints)
        nodes = 1 if only_torchrun and command_hints else max(1, ranks // gpus)
        if not ranks and not only_torchrun:
            questions.ask("how many nodes did the command run on? The draft has nodes: 1", line)

    chosen: dict[Quantity, int] = {"nodes": nodes, "gpus_per_node": gpus, "ranks": nodes * gpus}
    for hint in hints:
        value, winner = chosen[hint.quantity], best[hint.quantity]
        describes_one_node = hint not in command_hints and (hint.quantity, hint.value) == ("ranks", gpus)
        if hint.value != value and not describes_one_node:
            basis = f", from {winner.source}" if winner.value == value else ""
            conflict = f"{hint.source} says {hint.value}; the draft has {value}{basis}"
            questions.ask(f"which {_DESCRIPTIONS[hint.quantity]} did the run have? {conflict}", hint.line)
    return nodes, gpus
