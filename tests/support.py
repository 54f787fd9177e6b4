"""Writes cases and calls `repro` as a user does."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
GPU_RUNS = ROOT / "tests" / "data" / "gpu_runs"
FORMAT_1 = ROOT / "tests" / "data" / "format_1"
REPRO = [sys.executable, "-m", "repro"]
CASE_866 = (ROOT / "cases" / "thunder-866.yaml").read_text()
OLDEST, NEWEST = "2024-07", "2026-07"
WORKLOAD = """
import os
import torch

MODE = os.environ.get("MODE")

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)

    def forward(self, inputs, targets):
        return ((self.second(change(self.first(inputs)).tanh()) - targets) ** 2).mean()

def change(hidden):
    return hidden

def build_model():
    return Model()

def make_batch(generator):
    return torch.randn(8, 16, generator=generator), torch.randn(8, 4, generator=generator)
"""


def repro(*arguments, **environment):
    command = [*REPRO, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=1200)


def write_case(name="case.yaml", **keys):
    """A case that is valid with no keys given. A key given as None is left out."""
    case = {
        "title": "A test",
        "stack": OLDEST,
        "model": "Llama-3-8B",
        "gpus_per_node": 2,
        "flags": {"distributed_mode": "fsdp", "max_iters": 3, "n_layers": 1},
        "variants": {"first": {}, "second": {}},
        "invariants": ["weight_shapes", "weights", "loss", "gradients"],
    }
    stated = {key: value for key, value in (case | keys).items() if value is not None}
    Path(name).write_text(yaml.safe_dump(stated, sort_keys=False))
    return Path(name)


def write_workload_case(source=WORKLOAD, **keys):
    Path("bug.py").write_text(source)
    return write_case(**{"model": None, "workload": "bug.py", "flags": {"max_iters": 3}} | keys)


def gpu_run(name):
    """Unpack a stored GPU run into a run folder of that name here, and return the folder."""
    if not Path(name).exists():
        with tarfile.open(GPU_RUNS / f"{name}.tar.gz") as bundle:
            kept = ("bundle/records/", "bundle/run.json", "bundle/case.")
            bundle.extractall(members=[entry for entry in bundle if entry.name.startswith(kept)], filter="data")
        Path("bundle").rename(name)
    return Path(name)


def extended_copy(new_files, table, row):
    """Copy the package, add files to it and one row to a table of its registry, and return variables that select it."""
    copy = Path("extended").resolve()
    shutil.copytree(ROOT / "repro", copy / "repro")
    for folder in ("cases", "docker"):
        (copy / folder).symlink_to(ROOT / folder)
    for name, text in new_files.items():
        with (copy / "repro" / name.removeprefix("repro/")).open("x") as file:
            file.write(text)
    module = copy / "repro" / "registry" / f"{table}.py"
    head, rows, tail = re.split(r"(?ms)^(_ROWS = \[$.*?)^(?=\]$)", module.read_text())
    module.write_text(f"{head}{rows}    {row.strip().removesuffix(',')},\n{tail}")
    return {"PYTHONPATH": str(copy)}


def example(page, language):
    """The first block in that language on a page of the manual."""
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def write_site(name="site.yaml", **keys):
    Path(name).write_text(yaml.safe_dump(keys, sort_keys=False))
    return Path(name)


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def run(case, *arguments, **environment):
    """The exit code and the verdict of a run into ./out."""
    result = repro("run", case, "--json", "--out", "out", *arguments, **environment)
    assert result.stdout and "not every report" not in result.stderr, result.stderr
    return result.returncode, json.loads(result.stdout)


def findings_of(verdict, variant, role="main"):
    return [finding for finding in verdict["findings"] if (finding["variant"], finding["role"]) == (variant, role)]


def results(verdict, variant, role="main"):
    """Return the result of each check for one variant."""
    return {finding["check"]: finding["result"] for finding in findings_of(verdict, variant, role)}


def finding(verdict, variant, check, role="main"):
    """Return the variant's one finding of that check."""
    (only,) = [finding for finding in findings_of(verdict, variant, role) if finding["check"] == check]
    return only


def not_held(verdict):
    return [finding for finding in verdict["findings"] if finding["result"] != "held"]
