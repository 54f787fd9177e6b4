"""Locks, environments and runtimes, against the real package index."""

import json
import os
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest

from repro.stack.lock import Lock, base_lock, committed_lock, moved, pinned_lock
from repro.stack.pin_sources import published, shipped_releases
from repro.stack.spec import Stack, StackSpec, shipped_stack
from repro.stack.venv import ensure_venv
from repro.utils.errors import CannotRun
from tests.support import NEWEST, OLDEST, ROOT, finding, not_held, repro, run, write_case

pytestmark = pytest.mark.stack

JULY = ["torch==2.4.0", "lightning-thunder==0.2.0.dev20240721", "litgpt==0.4.5"]


def quietly(line):
    pass


def installed(variant):
    return json.loads(Path("out/records", variant, "values/rank-0/environment.json").read_text())["packages"]


@pytest.fixture
def tiny_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))
    spec = StackSpec(as_of=date(2024, 7, 29), packages=["six"])
    return base_lock(Stack("inline", spec, tmp_path / "absent.txt"), quietly)


def test_a_pin_moves_only_itself_and_what_it_forces(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path))
    stack = shipped_stack(OLDEST)
    base = committed_lock(stack)

    later_thunder = pinned_lock(stack.spec, base, ["lightning-thunder==0.2.0.dev20240728"], quietly)
    conflicting = pinned_lock(stack.spec, base, ["lightning-thunder==0.2.6"], quietly).versions()

    assert moved(base, later_thunder) == ["lightning-thunder 0.2.0.dev20240721 -> 0.2.0.dev20240728"]
    assert (conflicting["lightning"], conflicting["numpy"]) == ("2.3.3", "1.26.4")
    assert conflicting["torch"] == "2.9.0", "the newest on the day of that Thunder, and not today's"


def test_a_pin_keeps_the_wheels_that_were_uploaded_after_its_release_date(tmp_path, monkeypatch):
    """torch 2.10.0 came out on 2026-01-21, and gained rebuilt wheels on 2026-03-11."""
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path))
    spec = StackSpec(as_of=date(2025, 12, 1), packages=["torch==2.9.1"])

    pinned = pinned_lock(spec, Lock(""), ["torch==2.10.0"], quietly)

    shipped = re.search(r"^torch==2.10.0.*\n(?: .*\n)*", committed_lock(shipped_stack(NEWEST)).text, re.MULTILINE)
    assert set(re.findall(r"sha256:\w+", shipped[0])) <= set(re.findall(r"sha256:\w+", pinned.text))


@pytest.mark.parametrize("package", ["torch", "lightning-thunder"])
def test_the_index_lists_the_versions_and_dates_that_are_shipped(package):
    shipped = shipped_releases()[package]
    oldest, *_, newest = shipped

    assert list(published(package, oldest, newest, quietly).items()) == list(shipped.items())


def test_a_variant_with_its_own_pins_on_an_inline_stack():
    stack = {"as_of": "2024-07-29", "packages": JULY}
    variants = {"first": {}, "second": {"pins": ["litgpt==0.4.6"]}}

    code, verdict = run(write_case(stack=stack, variants=variants, model="llama-3-8b"))

    assert (code, verdict["stack_match"], not_held(verdict)) == (0, "exact", [])
    assert [installed(name)["litgpt"] for name in variants] == ["0.4.5", "0.4.6"]
    assert "litgpt 0.4.5 -> 0.4.6" in " ".join(Path("out/report.txt").read_text().split())


def test_a_version_that_does_not_exist_is_a_limit_and_not_a_verdict():
    code, verdict = run("thunder-866", "--pin", "litgpt==0.4.999")

    assert (code, verdict["status"]) == (3, "inconclusive")
    assert "litgpt==0.4.999" in finding(verdict, "eager", "completes")["summary"]


def test_lock_writes_hashes_and_no_addresses_beside_the_case():
    case = write_case(stack={"as_of": "2024-07-29", "packages": ["six"]})

    assert repro("lock", case).stdout.split() == ["case.lock.txt"]
    text = Path("case.lock.txt").read_text()
    assert "six==1.16.0" in text
    assert "--hash=sha256:" in text
    assert "://" not in text

    write_case(stack={"as_of": "2024-07-30", "packages": ["six"]})
    assert "renew it with `repro lock`" in repro("validate", case).stderr


def test_an_interrupted_install_is_done_again(tiny_lock):
    def interrupt(line):
        if line.startswith(("Prepared", "Installed")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_venv(tiny_lock, ">=3.10", interrupt)
    second, third = [], []
    python = ensure_venv(tiny_lock, ">=3.10", second.append)
    ensure_venv(tiny_lock, ">=3.10", third.append)

    assert second[0].startswith("Installing")
    assert third == []
    assert subprocess.run([python, "-c", "import six"]).returncode == 0


def test_a_package_with_another_hash_is_refused(tiny_lock):
    forged = Lock(f"six==1.16.0 --hash=sha256:{'0' * 64}\n")

    with pytest.raises(CannotRun, match="Hash mismatch"):
        ensure_venv(forged, ">=3.10", quietly)


def test_runtime_current_says_how_it_differs_and_a_pass_proves_nothing():
    """The newest stack's interpreter, lent the host's packages, stands for a user's own container."""
    stack = shipped_stack(NEWEST)
    python = ensure_venv(committed_lock(stack), stack.spec.python, quietly)
    host = next(folder for folder in sys.path if folder.endswith("site-packages"))
    Path("site.yaml").write_text("runtime: current\n")
    case = write_case(bug={"violates": ["loss"], "shows_at": ["cpu"]})

    result = subprocess.run(
        [python, "-m", "repro", "run", case, "--site", "site.yaml", "--out", "out", "--json"],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{host}"},
        stdout=subprocess.PIPE,
    )

    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["stack_match"], not_held(verdict)) == (3, "different", [])
    assert "torch is 2.10.0, not 2.4.0" in " ".join(Path("out/report.txt").read_text().split())
