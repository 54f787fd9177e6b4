"""A checkout or a wheel in place of a published package, by hand and under `git bisect run`."""

import subprocess
from pathlib import Path

import pytest

from tests.support import REPRO, WORKLOAD, repro, run, write_workload_case

pytestmark = pytest.mark.stack
PROJECT = """
project = {name = "gate", version = "1.0"}
build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}
"""


def git(*arguments):
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-C", "gate"]
    return subprocess.run(["git", *settings, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def test_git_bisect_finds_the_guilty_commit_past_those_that_do_not_build_or_fail_otherwise():
    history = {
        "good": "FACTOR = 1",
        "crashes": "FACTOR = 'text'",
        "does not build": None,
        "good again": "FACTOR = 2",
        "guilty": "FACTOR = float('nan')",
        "bad": "FACTOR = float('nan') * 2",
    }
    Path("gate").mkdir()
    git("init")
    for message, source in history.items():
        Path("gate/pyproject.toml").write_text(PROJECT if source else "[broken")
        Path("gate/gate.py").write_text(source or "")
        git("add", ".")
        git("commit", "-m", message)
    keys = {"variants": {"only": {}}, "invariants": ["finite"], "bug": {"violates": ["finite"], "shows_at": ["cpu"]}}
    case = write_workload_case(f"{WORKLOAD}\nimport gate\nchange = lambda hidden: hidden * gate.FACTOR", **keys)

    git("bisect", "start", "HEAD", "HEAD~5")
    printed = git("bisect", "run", *REPRO, "probe", case.resolve(), "--pin", ".")

    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "guilty\n"
    assert "passes: " in printed and "shows: " in printed and "skip" in git("bisect", "log")
    git("bisect", "reset")
    assert git("status", "--short", "--ignored") == "", "nothing was built in the checkout"

    Path("gate/gate.py").write_text("FACTOR = 3")
    Path("gate/never-fetched").mkdir()
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},never-fetched")
    _, verdict = run(case, "--pin", "./gate")
    assert verdict["status"] == "not_reproduced", "a change that is not committed counts"
    assert "gate absent -> 1.0+local." in " ".join(Path("out/report.txt").read_text().split())
    assert repro("bundle", "out").returncode == 0
