"""Imports a text, and insists that the draft is valid."""

from functools import cache
from pathlib import Path

from repro.intake.draft import draft_of
from repro.intake.render import draft_text
from repro.intake.report import read_report
from repro.run.known import known
from repro.run.options import Options
from repro.run.plan import make_plan
from tests.host.synthetic import LAPTOP

SCRIPT = "benchmark_litgpt.py"
FLAGS = "--model_name phi-2 --distributed_mode fsdp --compile thunder"
COMMAND = f"torchrun --nproc-per-node 4 {SCRIPT} {FLAGS}"
_known = cache(known)


def imported(text, day=None):
    draft = draft_of(read_report(text if isinstance(text, bytes) else text.encode(), "report"), day, _known())
    Path("draft.yaml").write_text(draft_text(draft), encoding="utf-8")
    if not draft.runnable:
        python = draft_text(draft).rpartition("model:\n")[2]
        Path("bug.py").write_text("".join(line[2:] + "\n" for line in python.splitlines()))
    make_plan(Options("draft.yaml", "cpu"), LAPTOP)
    return draft


def asks(draft, words):
    return any(words in each for each in draft.questions)
