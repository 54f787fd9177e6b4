""".venv/bin/python benchmarks/import_time.py

The processor time of `repro import` on awkward texts, at a quarter of its size limit and at the limit.
"""

import time

from repro.importer.draft import draft_of
from repro.importer.release_index import load_release_index
from repro.importer.report import MOST_BYTES, read_report

COMMAND = (
    "torchrun --nproc-per-node 8 benchmark_litgpt.py --model_name phi-2 --distributed_mode fsdp --compile thunder\n"
)
UNITS = {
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


def seconds(unit: str, size: int) -> float:
    raw, published = (COMMAND + "\n" + unit * (size // len(unit)))[:size].encode(), load_release_index()
    began = time.process_time()
    draft_of(read_report(raw, "report"), None, published)
    return time.process_time() - began


if __name__ == "__main__":
    for name, unit in UNITS.items():
        small, large = seconds(unit, MOST_BYTES // 4), seconds(unit, MOST_BYTES)
        print(f"{name:<16} {small:6.2f} s {large:6.2f} s  {large / small:4.1f} times", flush=True)
