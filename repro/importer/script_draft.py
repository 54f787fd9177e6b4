"""Writes the keys of a case that runs a reporter's own script."""

import re
from typing import Any

from repro.case.source import ASKS_FOR_CUDA
from repro.importer.claims import OUT_OF_MEMORY
from repro.importer.environment import find_gpu_memory
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.script_claims import script_bug
from repro.importer.script_runs import ACCELERATE_CALLS, ScriptRun, find_script_runs, visible_gpus
from repro.importer.script_source import ReportedScript
from repro.protocol.virtual_gpu import DEFAULT_GPU
from repro.registry.checks import COMPLETES, GRADIENTS, LOSS, OUTPUT, WEIGHTS
from repro.utils.text import listing

_TIMEOUT_SECONDS = 300


def script_keys(script: ReportedScript, lines: list[Line], questions: Questions) -> dict[str, Any]:
    """Return the script, its variants and the claims. The case asks for a sandbox, since the code is a stranger's."""
    if undefined := sorted(script.undefined_names):
        questions.ask(f"is the script whole? It does not define {listing(undefined[:5])}", script.line_numbers[0])
    name, runs = find_script_runs(script, lines, questions)
    bug, gpus = script_bug(script, lines, len(runs) > 1, questions), visible_gpus(script, lines)
    working = [run for run in runs if run.outcome == "works"]
    working = [] if working == runs else working
    failing = [run for run in runs if run.outcome == "fails"]
    compares_values = "violates" in bug
    ordered = working + (failing if failing and not compares_values else [run for run in runs if run not in working])
    if len(ordered) < len(runs):
        questions.ask("do the other commands matter? The draft has only those that are said to work or to fail")
    names = dict(zip(_variant_names(ordered), ordered, strict=True))
    variants = {variant: _variant_keys(name, run, gpus) for variant, run in names.items()}
    matrix = None
    if failing and len(ordered) > 1 and "unknown" not in bug and not compares_values:
        check = OUTPUT if "prints" in bug else COMPLETES
        bug["violates"] = [{"check": check.name, "variant": variant} for variant in names if names[variant] in failing]
    elif len(ordered) > 1 and not (working or compares_values):  # As cells, none is the reference of another.
        questions.ask("which command fails? The draft counts a failure of any")
        matrix = {variant: {"variants": [variant]} for variant in names}
    return {
        "sandbox": True,
        "gpu": DEFAULT_GPU if _uses_gpu(script) else None,
        "gpu_memory": find_gpu_memory(lines, questions) if bug.get("error") == OUT_OF_MEMORY else None,
        "timeout": _TIMEOUT_SECONDS,
        "variants": variants,
        "matrix": matrix,
        "invariants": [check.name for check in ((LOSS, GRADIENTS, WEIGHTS) if compares_values else (COMPLETES,))],
        "bug": bug,
        "texts": {name: script.text},
    }


def _uses_gpu(script: ReportedScript) -> bool:
    takes_any_gpu = script.calls(*ACCELERATE_CALLS) and "cpu=True" not in script.text
    return bool(takes_any_gpu or ASKS_FOR_CUDA.search(script.text) or "torch.accelerator" in script.text)


def _variant_keys(file: str, run: ScriptRun, gpus: int) -> dict[str, Any]:
    script = {"file": file, "args": run.arguments, "gpus": gpus if gpus > run.ranks else None}
    keys = {
        "script": {key: value for key, value in script.items() if value},
        "gpus_per_node": run.ranks,
        "env": run.env,
    }
    return {key: value for key, value in keys.items() if value}


def _variant_names(runs: list[ScriptRun]) -> list[str]:
    """Return a name for each run, from the arguments and the number of ranks in which the runs differ."""
    names: list[str] = []
    for number, run in enumerate(runs, 1):
        words = [word for word in run.arguments if any(word not in other.arguments for other in runs)]
        if any(other.ranks != run.ranks and other.arguments == run.arguments for other in runs):
            words.append(f"on-{run.ranks}")
        name = re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower())[:50].strip("-") or "reported"
        names.append(f"{name}.{number}" if name in names else name)
    return names
