import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from repro.stack.uv import run_uv
from tests.support import ROOT

pytestmark = pytest.mark.stack


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__pycache__"))
    return folder


def install(what, source):
    """Into ./env, with the newest dependencies and not the locked ones. No checkout is left to lean on."""
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, "env"], check=True)
    run_uv(["pip", "install", "--python", Path("env/bin/python").absolute(), what], "install it", print)
    shutil.rmtree(source)


def test_a_wheel_runs_a_shipped_case_from_any_folder(source, tmp_path):
    run_uv(["build", "--out-dir", tmp_path / "dist", source], "build it", print)  # The wheel is made from the sdist.
    install(next((tmp_path / "dist").glob("*.whl")), source)

    trained = subprocess.run(["env/bin/repro", "run", "thunder-866", "--ranks-per-node", "2", "--out", "out"])
    packed = subprocess.run(["env/bin/repro", "bundle", "out"])  # It copies the Dockerfile.

    assert (trained.returncode, packed.returncode) == (0, 0)
    assert json.loads(Path("out/verdict.json").read_text())["cause"]["kind"] == "initial_weights"
    assert "Divergence by layer and step" in Path("out/report.html").read_text()
    (data,) = Path("env").glob("lib/*/site-packages/repro/data")
    shipped = [
        path for top in ("cases", "docker") for path in (ROOT / top).rglob("*") if "__pycache__" not in path.parts
    ]
    assert [path for path in shipped if not (data / path.relative_to(ROOT)).exists()] == []


def test_a_git_url_installs_the_cases_and_their_stacks(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    install(f"git+file://{source}", source)

    shown = json.loads(subprocess.check_output(["env/bin/repro", "show", "thunder-866", "--json"]))

    assert shown["variants"]["thunder"]["jobs"]["values"]["model"]["config"]["n_embd"] == 64
