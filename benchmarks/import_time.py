""".venv/bin/python benchmarks/import_time.py

Measures the CPU time of `repro import` on awkward texts, at a quarter of its size limit and at the limit. If the time
is linear in the text, the second figure is about four times the first.
"""

import time

from repro.importer.draft import make_draft
from repro.importer.environment import load_release_index
from repro.importer.report import MAX_REPORT_BYTES, read_report

COMMAND = (
    "torchrun --nproc-per-node 8 benchmark_litgpt.py --model_name phi-2 --distributed_mode fsdp --compile thunder\n"
)
REPEATED_TEXTS = {
    "prose": "The loss differs on 8 H100, but torch 2.8.0 needs no more memory.\n\n",
    "commands": COMMAND,
    "other commands": "python a.py --b 1\n",
    "continued lines": "python a \\\n",
    "long lines": "python benchmark_litgpt.py " + "--a " * 2000 + "\n",
    "unclosed quotes": 'A="' + "\\\"'" * 2000 + "\n",
    "broken shell": "python " + "$((${[<" * 1000 + "\n",
    "exports": "export A=1\n",
    "headers": "#SBATCH -N 2\n",
    "table": "| a | 1 | b |\n|-|-|-|\n",
    "tabs": "thunder\t1\t2\n",
    "nested quotes": "> " * 30 + "- a\nb\n",
    "brackets": "[[`*_<!-",
    "one word": "a" * 8000 + "\n",
    "spaces": "a" + " " * 8000 + "b\n",
    "digits": "torch 1" + "1." * 4000 + "\n",
    "tracebacks": "[rank0]: RuntimeError: a b c\n",
}


def import_seconds(text: str, size: int) -> float:
    """Return the CPU time that it takes to import one command, followed by the text repeated up to `size` bytes."""
    raw = (COMMAND + "\n" + text * (size // len(text)))[:size].encode()
    index = load_release_index()
    began = time.process_time()
    make_draft(read_report(raw, "report"), None, index)
    return time.process_time() - began


if __name__ == "__main__":
    for name, text in REPEATED_TEXTS.items():
        small, large = import_seconds(text, MAX_REPORT_BYTES // 4), import_seconds(text, MAX_REPORT_BYTES)
        print(f"{name:<16} {small:6.2f} s {large:6.2f} s  {large / small:4.1f} times", flush=True)
