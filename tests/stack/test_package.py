import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, write_case

pytestmark = pytest.mark.stack


def test_installed_from_git_it_runs_from_any_folder(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "-qq", "--no-compile", f"git+file://{source}"], check=True)
    shutil.rmtree(source)

    shown = json.loads(subprocess.check_output(["env/bin/repro", "show", "thunder-866", "--json"]))
    trained = subprocess.run(["env/bin/repro", "run", write_case(variants={"only": {}}, invariants=[]), "--out", "out"])

    assert shown["variants"]["thunder"]["jobs"]["values"]["model"]["config"]["n_embd"] == 64
    assert trained.returncode == 0
    assert "Rerun    repro run case.yaml --scale cpu" in Path("out/report.txt").read_text()
