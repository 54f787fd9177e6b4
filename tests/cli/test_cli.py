"""The commands as a user calls them, up to the point at which they would install something."""

import importlib.util
import json
import subprocess
from pathlib import Path

import pytest
import yaml

from repro.models.litgpt.catalogue import Catalogue
from repro.stack.lock import committed_lock
from repro.stack.spec import shipped_stack
from repro.utils import paths
from tests.support import ROOT, finding, repro, run, write_case


@pytest.fixture(autouse=True)
def _nothing_gets_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    yield
    assert not list(tmp_path.glob("cache/venvs/*/finished"))


def test_the_host_has_no_torch():
    assert importlib.util.find_spec("torch") is None


def test_list_and_validate_cover_the_shipped_cases():
    names = [row["case"] for row in json.loads(repro("list", "--json").stdout)]
    assert "thunder-866" in names
    assert repro("validate", *names).stdout.count(": valid\n") == len(names)


@pytest.mark.parametrize("name", paths.shipped(paths.STACKS))
def test_a_shipped_stack_has_a_current_lock_and_catalogue(name):
    stack = shipped_stack(name)
    lock, for_gpus = committed_lock(stack), committed_lock(stack.for_gpus())
    for text in (lock.text, for_gpus.text):
        assert "://" not in text
        assert all("--hash=sha256:" in entry for entry in text.replace("\\\n", "").splitlines()[2:])
    assert lock.versions()["torch"] == for_gpus.versions()["torch"]
    assert ("nvfuser" in lock.text, "nvfuser" in for_gpus.text) == (False, stack.spec.gpu is not None)
    assert Catalogue.read(stack.catalogue_path).litgpt == lock.versions()["litgpt"]


def test_show_prints_the_resolved_plan():
    plan = yaml.safe_load(repro("show", "thunder-866").stdout)
    jobs = [variant["jobs"]["values"] for variant in plan["variants"].values()]
    assert [(job["ranks"], job["sharding"]["kind"]) for job in jobs] == [(8, "fsdp1"), (8, "thunder_fsdp")]
    assert "the default here" in plan["runs_on"]


def test_validate_reports_every_bad_file():
    result = repro("validate", write_case("a.yaml", model="phi-22"), write_case("b.yaml"), "absent.yaml")
    assert result.returncode == 2
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == ["a.yaml", "absent.yaml"]
    assert result.stdout == "b.yaml: valid\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "thunder-867"], "did you mean 'thunder-866'?"),
        (["run", "thunder-866", "--pin", "torch"], "PACKAGE==VERSION"),
        (["run", "thunder-866", "--fixed"], "fixed_in"),
        (["run", "thunder-866", "--scale", "huge"], "one-gpu"),
        (["run", "thunder-866", "--site", "absent.yaml"], "absent.yaml: cannot be read"),
        (["run", "thunder-1176", "--cell", "llama"], "unknown cell 'llama'"),
        (["judge", "."], "not a run folder"),
        (["lock", "2024_07"], "did you mean '2024-07'?"),
    ],
)
def test_bad_arguments_exit_2_and_leave_nothing(arguments, words):
    result = repro(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("keys", "arguments", "words"),
    [
        ({"flags": {"distributed_mode": "fsdp2"}}, [], "FSDP2 does not run on the CPU in torch 2.4.0"),
        ({"date": "2024-09-19", "flags": {"compile": "thunder_dynamo"}}, [], "ThunderFX is not in Thunder"),
        ({}, ["--scale", "full"], "this machine has no usable GPU"),
        ({}, ["--site", "current.yaml"], "this interpreter has no torch"),
        ({"pins": ["torch==2.5.0"]}, ["--site", "current.yaml"], "cannot apply pins"),
        ({"invariants": [{"check": "peak_memory", "max_ratio": 1.1}]}, ["--scale", "cpu"], "--scale virtual-gpu"),
    ],
)
def test_a_limit_exits_3_by_name_before_any_install(keys, arguments, words):
    Path("current.yaml").write_text("runtime: current\n")
    code, verdict = run(write_case(**keys), *arguments)
    assert (code, verdict["status"]) == (3, "inconclusive")
    assert words in finding(verdict, "first", "completes")["summary"]
    assert not Path("cache").exists()


def test_at_scale_cpu_thunder_1176_is_inconclusive_at_once_and_judges_the_reporters_figures():
    code, verdict = run("thunder-1176", "--scale", "cpu")
    assert (code, {row["result"] for row in verdict["findings"]}) == (3, {"inconclusive"})
    assert all("repro run thunder-1176 --scale virtual-gpu" in row["summary"] for row in verdict["findings"])
    assert not Path("cache").exists()
    violated = [(row["cell"], row["variant"]) for row in verdict["memory"] if row["reported_result"] == "violated"]
    assert violated == [("stablecode-8k", "fsdp2-thunder"), ("stablecode-16k", "fsdp2-thunder")]


def test_a_failed_install_is_inconclusive(tmp_path):
    code, verdict = run("thunder-866", UV_CACHE_DIR=str(tmp_path / "empty"))
    assert code == 3
    assert "could not install the stack" in finding(verdict, "eager", "completes")["summary"]


def test_results_are_never_overwritten():
    for _ in range(3):
        repro("run", "thunder-866", "--scale", "full")
    folders = sorted(Path("runs").iterdir())
    before = (folders[0] / "verdict.json").stat().st_mtime_ns

    again = repro("run", "thunder-866", "--scale", "full", "--out", folders[0])

    assert (len(folders), again.returncode, repro("judge", folders[0]).returncode) == (3, 2, 3)
    assert (folders[0] / "verdict.json").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "upgrade"), ('{"format": 1', "damaged"), ("[]", "damaged")]
)
def test_a_run_folder_that_cannot_be_read(text, words):
    Path("run.json").write_text(text)
    result = repro("judge", ".")
    assert (result.returncode, words in result.stderr) == (2, True)


def test_a_title_stays_text():
    report = repro("run", write_case(title="[red]x[/blue] :smile: \x1b[2J"), "--scale", "full").stdout
    assert report.startswith("case: [red]x[/blue] :smile:  [2J\n")


def test_an_ascii_locale_does_not_fail_a_run():
    result = repro("run", write_case(title="Caf\xe9"), "--scale", "full", PYTHONIOENCODING="ascii")
    assert result.stdout.startswith("case: Caf\\xe9\n")


def test_make_passes_its_variables_on_as_text(tmp_path):
    case = write_case(tmp_path / "a $(b) 'c'; d.yaml")
    variables = [f"CASE={case}", "SCALE=full", f"ARGS=--json --out {tmp_path / 'out'}"]
    result = subprocess.run(["make", "-s", "-C", ROOT, "repro", *variables], capture_output=True, text=True)
    assert result.stdout, result.stderr
    assert (json.loads(result.stdout)["case"], result.returncode) == (case.stem, 2)


def test_make_help_lists_the_targets():
    lines = subprocess.check_output(["make", "-s", "-C", ROOT, "help"], text=True).splitlines()
    assert {"repro", "test", "lint", "types"} <= {line.split()[1] for line in lines}
