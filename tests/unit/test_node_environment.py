"""The caches and the library path with which a worker starts."""

import os
import subprocess
import sys
from pathlib import Path

from repro.launch.ranks import start_ranks
from repro.stack.interpreter import COMPILER_CACHES, Interpreter
from tests.support import ROOT

PRINT_CACHES = "import os; print(os.environ['TRITON_CACHE_DIR'], os.environ['CUDA_CACHE_PATH'])"


def test_the_compilers_caches_are_the_launchs_own_whatever_the_shell_says(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/shared/triton")

    with Interpreter(Path(sys.executable), True).worker() as command:
        caches = [Path(command.environment[name]) for name in COMPILER_CACHES]
        assert all(cache.is_dir() and cache.is_relative_to(command.environment["TMPDIR"]) for cache in caches)

    assert {"TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"} <= set(COMPILER_CACHES)
    assert not any(cache.exists() for cache in caches)


def test_a_cache_that_the_site_or_the_case_names_is_used():
    python, source = Interpreter(Path(sys.executable), True), {"repro/__init__.py": "", "repro/worker.py": PRINT_CACHES}

    with start_ranks(python, Path(), {"TRITON_CACHE_DIR": "/raid/triton"}, source=source) as ranks:
        ranks.worker.wait(60)

    triton, cuda = Path("launch.log").read_text().split()
    assert (triton, "compiler-caches" in cuda) == ("/raid/triton", True)


def test_a_stacks_library_path_keeps_the_driver_that_the_image_added_at_its_start(monkeypatch):
    (driver := Path("compat").resolve()).mkdir()
    (driver / "libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{driver}:/site/torch/lib:/usr/local/cuda/lib64")

    with Interpreter(Path(sys.executable), True, {"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"}).worker() as command:
        assert command.environment["LD_LIBRARY_PATH"] == f"{driver}:/usr/local/cuda/lib64"


def test_the_entrypoint_keeps_the_library_path_of_the_bases_start_up_file():
    Path("start-up").write_text('echo banner; export LD_LIBRARY_PATH="/compat/lib.real:$LD_LIBRARY_PATH"')
    command = ["sh", ROOT / "docker/scripts/entrypoint", "sh", "-c", 'cat; echo "$LD_LIBRARY_PATH"']
    environment = os.environ | {"BASH_ENV": "./start-up", "LD_LIBRARY_PATH": "/cuda"}

    result = subprocess.run(command, input="orders\n", env=environment, capture_output=True, text=True, timeout=60)

    assert (result.stdout, result.stderr) == ("orders\n/compat/lib.real:/cuda\n", "banner\n")
