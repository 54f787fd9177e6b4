import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import finding, repro, run, write_case

OLD, NEW = (f"venvs/{letter * 16}-py3.11" for letter in "ab")


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))


def fill():
    """Two environments that share 4 MB with path other and with uv's cache, and have 1 MB path of their own."""
    Path("uv").mkdir()
    Path("uv/torch.so").write_bytes(os.urandom(4 * 10**6))
    for name in (OLD, NEW):
        Path("cache", name).mkdir(parents=True)
        Path("cache", name, "own.pyc").write_bytes(os.urandom(10**6))
        os.link("uv/torch.so", Path("cache", name, "torch.so"))
    os.utime(Path("cache", OLD), (time.time() - 40 * 86400,) * 2)


def test_the_cache_is_in_the_users_cache_folder(tmp_path):
    usage = json.loads(repro("cache", "--json", REPRO_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path)).stdout)
    assert (usage["folder"], usage["bytes"]) == (str(tmp_path / "thunder-repro"), 0)
    assert not (tmp_path / "thunder-repro").exists()


def test_a_shared_file_counts_once_and_is_not_called_freed():
    fill()
    shown = repro("cache").stdout
    assert shown.startswith("6.0 MB in ") and "4.0 MB is in both" in shown

    pruned = repro("cache", "prune", "--older-than", 30).stdout

    assert "which freed 1.0 MB" in pruned and "another 4.0 MB" in pruned
    assert [Path("cache", path).exists() for path in (OLD, NEW)] == [False, True]


def test_a_local_wheel_that_is_used_does_not_age():
    wheel = Path("cache/wheels", mark := f"local.{'a' * 11}x")
    wheel.mkdir(parents=True)
    os.utime(wheel, (time.time() - 40 * 86400,) * 2)
    subprocess.run([sys.executable, "-c", f"from repro.stack.uv import *; links_for('a==1+{mark}')"], check=True)

    assert json.loads(repro("cache", "prune", "--older-than", 30, "--json").stdout)["entries"] == 0
    assert repro("cache", "prune", "--older-than", 30, "--downloads").returncode == 2


def test_prune_removes_only_what_we_made():
    fill()
    kept = [Path(path) for path in ("cache/venvs/mine/a", "cache/locks/mine.txt", "cache/launches/a/b", "outside/a")]
    for path in kept:
        path.parent.mkdir(parents=True)
        path.touch()
    Path("cache/venvs", "c" * 16 + "-other").symlink_to(Path("outside").resolve())

    assert json.loads(repro("cache", "prune", "--json").stdout)["entries"] == 3
    assert all(path.exists() for path in kept) and Path("uv/torch.so").exists()
    assert [path.name for path in Path("cache/venvs").iterdir()] == ["mine"]


def test_nothing_is_pruned_under_a_run():
    fill()
    code = "from repro.utils.cache import held_part; held_part('venvs'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        result = repro("cache", "prune")
        running.communicate(b"\n")
    assert (result.returncode, "a run is using the cache" in result.stderr) == (3, True)
    assert Path("cache", OLD).exists()
    assert repro("cache", "prune").returncode == 0


def test_a_cache_that_cannot_be_made_is_named():
    Path("cache").touch()
    code, verdict = run(write_case())
    assert (code, "set REPRO_CACHE_DIR" in finding(verdict, "first", "completes")["summary"]) == (3, True)


@pytest.mark.parametrize("arguments", [[], ["--pin", "litgpt==0.4.6"]], ids=["install", "resolve"])
def test_an_index_that_cannot_be_reached_is_named_and_leaves_nothing(arguments):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://someone:hidden-word@127.0.0.1:{closed.getsockname()[1]}"
        code, verdict = run(write_case(), *arguments, UV_DEFAULT_INDEX=index, UV_NO_CONFIG="1", UV_HTTP_RETRIES="0")

    summary = finding(verdict, "first", "completes")["summary"]
    assert (code, "the package index cannot be reached" in summary) == (3, True), summary
    assert "hidden-word" not in summary
    assert json.loads(repro("cache", "--json").stdout)["bytes"] == 0
