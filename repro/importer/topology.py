"""How many nodes and GPUs: from a launcher's options, from SBATCH headers and from prose."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

from repro.importer.lines import Line
from repro.importer.questions import Questions

Size = Literal["nodes", "gpus_per_node", "ranks"]
_MOST, _USUAL = 4096, 8
_TORCHRUN: dict[str, Size] = {"--nnodes": "nodes", "--nproc-per-node": "gpus_per_node"}
_SLURM: dict[str, Size] = {
    **dict.fromkeys(("-N", "--nodes"), "nodes"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node", "--gpus-per-node", "--gres"), "gpus_per_node"),
    **dict.fromkeys(("-n", "--ntasks", "-G", "--gpus"), "ranks"),
}
_MPI: dict[str, Size] = {"-np": "ranks", "-n": "ranks", "-N": "gpus_per_node", "-npernode": "gpus_per_node"}
_OPTIONS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCHRUN),
    **dict.fromkeys(("srun", "sbatch", "#SBATCH"), _SLURM),
    **dict.fromkeys(("mpirun", "mpiexec"), _MPI),
}
_WORDS = {"single": 1, "one": 1, "two": 2, "three": 3, "four": 4, "six": 6, "eight": 8, "sixteen": 16}
_N = rf"\b(\d{{1,4}}|{'|'.join(_WORDS)})"
_GPU = r"(?:NVIDIA )?(?:GPU|G?[AHBV][12]00|L40S?)s?\b"
_EACH = r"(?: GPUs)?(?: each| per node|/node| on each)"
_NODES = rf"{_N}[ -](?:DGX |{_GPU} )?nodes?\b"
_PROSE: dict[str, tuple[Size, ...]] = {
    rf"{_N} ?x ?(\d{{1,2}})(?: ?x)? ?{_GPU}": ("nodes", "gpus_per_node"),
    rf"{_NODES},? (?:x|of|with|each with) {_N}(?: ?x)? ?{_GPU}": ("nodes", "gpus_per_node"),
    _NODES: ("nodes",),
    rf"{_N}(?: ?x)? ?{_GPU}{_EACH}": ("gpus_per_node",),
    rf"(?<!/){_N}(?: ?x ?|[ -]){_GPU}": ("ranks",),
}


@dataclass(frozen=True)
class Statement:
    size: Size
    value: int
    source: str
    line: int
    counts_tasks: bool = False
    """Under torchrun, a task is a whole node."""
    block: int | None = None


def in_options(words: list[str], line: int, questions: Questions) -> list[Statement]:
    """The innermost launcher's first. `words` end before the script."""
    found: list[Statement] = []
    options: dict[str, Size] = {}
    launcher = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if (name := PurePosixPath(word).name) in _OPTIONS:
            launcher, options = name, _OPTIONS[name]
        key, equals, value = word.partition("=")
        key, value = key.replace("_", "-"), value if equals else following
        if attached := re.fullmatch(r"(-[NnG])(\d+)", key):
            key, value = attached.groups()
        if key == "--standalone" and options is _TORCHRUN:
            key, value = "--nnodes", "1"
        matching = [key] if key in options else [each for each in options if len(key) > 3 and each.startswith(key)]
        if len(matching) != 1 or (key == "--gres" and "gpu" not in value):
            continue
        number = re.fullmatch(r"(?:[a-z]\w*:){0,2}(\d{1,4})([:-]\d+)?", value)
        if number is None or number[2] or not 1 <= int(number[1]) <= _MOST:
            questions.ask(f"{launcher} {key} {value} is not one count", line)
        if number and 1 <= int(number[1]) <= _MOST:
            tasks = options is not _TORCHRUN and not re.match(r"-G|--g", key) and options[matching[0]] != "nodes"
            found.append(Statement(options[matching[0]], int(number[1]), f"{launcher} {key}", line, tasks))
    return found[::-1]


def in_headers(lines: list[Line], questions: Questions) -> list[Statement]:
    headers = (each for each in lines if each.text.lstrip().startswith("#SBATCH"))
    found = ((each, in_options(each.text.split(" #")[0].split(), each.number, questions)) for each in headers)
    return [replace(each, block=line.block) for line, stated in found for each in stated]


def in_prose(lines: list[Line]) -> Iterator[Statement]:
    for line in (each for each in lines if not each.is_code and not each.text.startswith(("|", "#SBATCH"))):
        text = line.text
        for pattern, sizes in _PROSE.items():
            for found in re.finditer(pattern, text, re.IGNORECASE):
                for size, word in zip(sizes, found.groups(), strict=True):
                    if 1 <= (value := int(word) if word.isdecimal() else _WORDS.get(word.lower(), 0)) <= _MOST:
                        yield Statement(size, value, f"'{found[0]}'", line.number)
            text = re.sub(pattern, " ", text, flags=re.IGNORECASE)


def settle(
    words: list[str],
    stated: list[Statement],
    elsewhere: list[Statement],
    distributed: bool,
    line: int,
    questions: Questions,
) -> tuple[int, int]:
    """Nodes and GPUs per node. `stated` is what the command and its job script say, and comes before the prose."""
    under_torchrun = any(_OPTIONS.get(PurePosixPath(word).name) is _TORCHRUN for word in words)
    stated = [each for each in stated if not (each.counts_tasks and under_torchrun)]
    if not distributed and not stated:
        return 1, 1
    # One GPU is what reporters compare a distributed run with.
    known = [*stated, *(each for each in elsewhere if (each.size, each.value) != ("ranks", 1))]
    by_weight = sorted(known, key=lambda each: not each.counts_tasks)
    first = {each.size: each for each in reversed(by_weight)}
    nodes, gpus, ranks = (first[size].value if size in first else 0 for size in ("nodes", "gpus_per_node", "ranks"))
    if nodes and ranks and first["ranks"].counts_tasks and not (gpus and first["gpus_per_node"].counts_tasks):
        gpus = 0  # Each task is a rank, however many GPUs the job holds.
    if not gpus and ranks and not ranks % (nodes or 1) and (nodes or ranks <= _USUAL):
        gpus = ranks // (nodes or 1)
    if not gpus:
        gpus = _USUAL if distributed else 1
        if distributed:
            questions.ask(f"how many GPUs does a node have? The draft has gpus_per_node: {gpus}", line)
    if not nodes:
        alone = under_torchrun and all(each.source.startswith("torch") for each in stated)  # Its default is one node.
        nodes = 1 if alone and stated else max(1, ranks // gpus)
        if not ranks and not alone:
            questions.ask("how many nodes? The draft has nodes: 1", line)
    chosen: dict[Size, int] = {"nodes": nodes, "gpus_per_node": gpus, "ranks": nodes * gpus}
    for each in known:
        if each.value != chosen[each.size] and (each in stated or (each.size, each.value) != ("ranks", gpus)):
            basis = f", from {first[each.size].source}" if first[each.size].value == chosen[each.size] else ""
            what = {"nodes": "node count", "gpus_per_node": "GPUs per node", "ranks": "GPU count"}[each.size]
            questions.ask(
                f"which {what}? {each.source} says {each.value}; the draft has {chosen[each.size]}{basis}", each.line
            )
    return nodes, gpus
