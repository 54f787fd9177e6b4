"""Helpers for the tests of `repro import`."""

from functools import cache
from pathlib import Path

from repro.importer.draft import format_draft, make_draft
from repro.importer.environment import load_release_index
from repro.importer.report import read_report
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from tests.synthetic import LAPTOP

SCRIPT = "benchmark_litgpt.py"
FLAGS = "--model_name phi-2 --distributed_mode fsdp --compile thunder"
COMMAND = f"torchrun --nproc-per-node 4 {SCRIPT} {FLAGS}"
_release_index = cache(load_release_index)


def imported(text, day=None):
    """Return the draft of a report, after checking that its YAML is a valid case that can be planned."""
    draft = make_draft(read_report(text if isinstance(text, bytes) else text.encode(), "report"), day, _release_index())
    Path("draft.yaml").write_text(format_draft(draft), encoding="utf-8")
    if not draft.runnable:
        python = format_draft(draft).rpartition("model:\n")[2]
        Path("bug.py").write_text("".join(line[2:] + "\n" for line in python.splitlines()))
    make_plan(RunOptions("draft.yaml", "cpu"), LAPTOP)
    return draft


def asks(draft, words):
    """Return whether any open question of the draft contains the words."""
    return any(words in question for question in draft.questions)
