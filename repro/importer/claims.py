"""The invariants, the claims and the reported figures of a draft."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import ByteSize, TypeAdapter

from repro.case.invariants import CheckName
from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.runs import Run
from repro.importer.signature import OUT_OF_MEMORY
from repro.importer.symptoms import Symptoms
from repro.protocol.virtual_gpu import GPUS, GpuName
from repro.utils.text import listing

RATIO = 1.1
COMPARING: tuple[CheckName, ...] = ("local_shapes", "weights", "loss", "gradients", "peak_memory", "step_time")
_USUAL: tuple[CheckName, ...] = ("weight_shapes", "loss", "gradients", "weights", "finite")
_STATED_CARDS = (r"total capacity of (\d{1,3}(?:\.\d{1,3})? GiB)", r"MiB / +([1-9]\d{3,5}MiB)")
_GPU_SPELLINGS: dict[str, GpuName] = {
    "A100-SXM4-40GB": "A100-40GB",
    **{name: name for name in GPUS},
    "A100": "A100-80GB",
}

Sizes = list[tuple[Run, str]]


def checks_for(symptoms: Symptoms, has_figures: bool) -> list[CheckName]:
    checks: list[CheckName] = [each for each in symptoms.checks if each != "completes"]
    if symptoms.error:  # After a crash there is nothing else to judge.
        checks = [each for each in checks if each == "peak_memory" and symptoms.error == OUT_OF_MEMORY]
    if "local_shapes" in checks:
        checks.insert(1, "weight_shapes")
    if has_figures:
        checks.append("peak_memory")
    complains = checks or symptoms.error or symptoms.checks
    return list(dict.fromkeys(checks)) if complains else list(_USUAL)


def invariants_of(checks: list[CheckName]) -> list[Any]:
    ratios = ("peak_memory", "step_time")
    return [{"check": each} | ({"max_ratio": RATIO} if each in ratios else {}) for each in checks or ["completes"]]


def bug_of(
    symptoms: Symptoms,
    checks: list[CheckName],
    cells: list[list[Run]],
    sizes: Sizes,
    place: Callable[[Run], dict[str, str]],
    questions: Questions,
) -> dict[str, Any]:
    over = [
        {"check": "peak_memory", **place(run)} for cell in cells for run in cell[1:] if _exceeds(run, cell[0], sizes)
    ]
    over = over if "peak_memory" in checks else []
    if symptoms.error and not (symptoms.error == OUT_OF_MEMORY and over):
        return {"error": symptoms.error}
    worded = {each: line for each, line in symptoms.checks.items() if each in (*checks, "completes")}
    worded = {"completes": worded["completes"]} if "completes" in worded else worded
    bare = [each for each in worded if not (each == "peak_memory" and over)]
    if bare:
        questions.ask(f"does the report claim {listing(bare)}? That is read from its words", min(worded.values()))
    if not bare and not over:
        questions.ask("what goes wrong? No symptom was found, so the draft has no `bug`, and expects all to hold")
    if ratios := [each for each in checks if each in ("peak_memory", "step_time")]:
        questions.ask(f"how much is too much? The draft allows {RATIO} times the reference in {listing(ratios)}")
    return {"violates": [*bare, *over]} if bare or over else {}


def _exceeds(run: Run, reference: Run, sizes: Sizes) -> bool:
    ours, theirs = (next((size for each, size in sizes if each.setup == one.setup), None) for one in (run, reference))
    if ours is None or theirs in (None, "OOM"):
        return False
    in_bytes = TypeAdapter(ByteSize).validate_python
    return ours == "OOM" or in_bytes(ours) > RATIO * in_bytes(theirs)


def card_of(lines: list[Line], questions: Questions) -> str | None:
    """The size of the reporter's GPU."""
    text = "\n".join(each.text for each in lines)
    for pattern in _STATED_CARDS:
        if (found := re.search(pattern, text)) and not found[1].startswith("0"):
            return found[1]
    for name, gpu in _GPU_SPELLINGS.items():
        if name in text:
            size = f"{GPUS[gpu].memory_mib} MiB"
            questions.ask(f"how large is the reporter's {name}? The draft has gpu_memory: {size}")
            return size
    questions.ask("how large is the reporter's GPU? Without `gpu_memory`, running out of memory decides nothing")
    return None
