"""What the virtual GPU refuses before any rank runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import repro, run


def test_a_missing_compiler_is_inconclusive_with_the_command_that_supplies_it(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "dnf").symlink_to(shutil.which("true"))
    bare = {"PATH": str(tmp_path / "bin"), "CC": "", "REPRO_CACHE_DIR": "cache"}

    code, verdict = run("thunder-1176", **bare)
    offer = json.loads(repro("doctor", "--json", **bare).stdout)["scales"]["virtual-gpu"]

    assert (code, verdict["status"], Path("cache").exists()) == (3, "inconclusive", False)
    remedy = "needs a C compiler, and none was found; run `sudo dnf install gcc"
    assert remedy in verdict["findings"][0]["summary"]
    assert (offer["available"], remedy in offer["detail"]) == (False, True)


@pytest.mark.skipif(sys.version_info[:2] == (3, 10), reason="this interpreter is the one that the stack needs")
def test_a_missing_python_is_inconclusive_with_the_command_that_supplies_it(tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ("gcc", "nm"):
        (tmp_path / "bin" / program).symlink_to(shutil.which("true"))
    bare = {"PATH": str(tmp_path / "bin"), "CC": "", "REPRO_CACHE_DIR": "cache", "UV_PYTHON_DOWNLOADS": "never"}
    bare["UV_PYTHON_INSTALL_DIR"] = str(tmp_path / "pythons")

    code, verdict = run("thunder-1176", **bare)
    offer = json.loads(repro("doctor", "--json", **bare).stdout)["scales"]["virtual-gpu"]

    remedy = "Python 3.10; run `uv python install 3.10`"
    assert (code, remedy in verdict["findings"][0]["summary"]) == (3, True)
    assert f"stack 2024-11 lacks {remedy}" in offer["detail"]


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    result = repro("show", "thunder-1176", "--gpu", "B200")
    assert (result.returncode, "unknown GPU 'B200'; the virtual GPUs are H100, H200" in result.stderr) == (2, True)
