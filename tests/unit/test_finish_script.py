"""What a stack's interpreter inherits from a base image, once docker/scripts/finish.py has made its environment."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from repro.stack.interpreter import Interpreter
from tests.support import ROOT

TOOLKIT = {
    "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas",
    "TRITON_CUOBJDUMP_PATH": "/usr/local/cuda/bin/cuobjdump",
    "TRITON_NVDISASM_PATH": "/usr/local/cuda/bin/nvdisasm",
    "TRITON_CUDACRT_PATH": "/usr/local/cuda/include",
    "TRITON_CUDART_PATH": "/usr/local/cuda/include",
    "TRITON_CUPTI_LIB_PATH": "/usr/local/cuda/lib64",
    "TRITON_CUPTI_INCLUDE_PATH": "/usr/local/cuda/include",
}
"""The variables that NGC's images set."""
OTHERS = {"TRITON_LIBCUDA_PATH": "/usr/local/cuda/compat", "TRITON_DEBUG": "1"}
LOOK = """
import importlib.util, json, os
variables = {name: value for name, value in os.environ.items() if name.startswith("TRITON_") and "CACHE" not in name}
print(json.dumps([variables, importlib.util.find_spec("transformer_engine") is not None]))
"""


def write_package(folder):
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()


@pytest.fixture
def finished(tmp_path, monkeypatch):
    """Return a function that finishes a stack on a base which has torch, Transformer Engine and NGC's variables."""
    base, folder = tmp_path / "base", tmp_path / "stacks/key"
    for name in ("torch", "transformer_engine"):
        write_package(base / name)
    for name in [name for name in os.environ if name.startswith("TRITON_")]:
        monkeypatch.delenv(name)
    for name, value in (TOOLKIT | OTHERS | {"PYTHONPATH": str(base)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(base)
    finish_stack = runpy.run_path(str(ROOT / "docker/scripts/finish.py"))["finish_stack"]
    monkeypatch.setitem(finish_stack.__globals__, "ROOT", tmp_path)

    def finish(kept):
        packages = folder / f"lib/python3.{sys.version_info.minor}/site-packages"
        write_package(packages / ("thunder" if kept else "torch"))
        (folder / "planned.json").write_text(json.dumps({"kept": kept, "versions": {"torch": "1"}, "environment": {}}))
        finish_stack(folder)
        environment = json.loads((folder / "stack.json").read_text())["environment"]
        return Interpreter(Path(folder, "bin/python"), True, environment)

    return finish


def seen_by(interpreter, **stated):
    """Return the Triton variables of a rank, and whether it could import Transformer Engine."""
    with interpreter.worker(source={"empty.py": ""}) as command:
        output = subprocess.check_output([interpreter.path, "-c", LOOK], env=command.environment | stated)
    return tuple(json.loads(output))


def test_a_torch_under_test_gets_neither_the_bases_toolkit_nor_its_transformer_engine(finished):
    assert seen_by(finished(kept=[])) == (OTHERS, False)


def test_a_case_can_still_ask_for_the_bases_ptxas(finished):
    stated = {"TRITON_PTXAS_PATH": TOOLKIT["TRITON_PTXAS_PATH"]}
    assert seen_by(finished(kept=[]), **stated)[0] == OTHERS | stated


def test_the_bases_torch_keeps_both(finished):
    assert seen_by(finished(kept=["torch"])) == (TOOLKIT | OTHERS, True)
