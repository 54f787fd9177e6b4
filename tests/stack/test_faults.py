"""Faults planted in real ranks."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.stack import planted
from tests.stack.cgroups import limited_cgroup
from tests.support import REPRO, finding, repro, results, run, wait_for, write_case

pytestmark = pytest.mark.stack


def one_variant(fault, timeout=600, bug=None, **settings):
    variants = {"only": {"env": planted(fault, **settings)}}
    return write_case(variants=variants, invariants=[], gpus_per_node=3, timeout=timeout, bug=bug)


def where(verdict):
    failure = verdict["failures"]["only"]
    return failure["kind"], failure["rank"], failure["phase"], failure["step"]


def test_wrong_values_are_traced_to_their_stage():
    variants = {
        "healthy": {},
        "doubled": {"env": planted("double_gradients")},
        "scaled": {"env": planted("scale_logits")},
    }

    code, verdict = run(write_case(variants=variants))

    assert code == 1
    assert results(verdict, "doubled")["weights"] == "held", "AdamW cancels the factor"
    assert "every gradient is 2.0 times that of healthy" in finding(verdict, "doubled", "gradients")["summary"]
    assert verdict["cause"]["kind"] == "gradients"
    assert finding(verdict, "scaled", "loss")["summary"].startswith("at step 1 ")


def test_a_leak_is_told_from_a_healthy_run():
    variants = {"healthy": {}} | {name: {"env": planted(f"leak_{name}")} for name in ("objects", "memory")}

    _, verdict = run(write_case(variants=variants, invariants=["memory_growth"]), "--jobs", 2)

    assert [results(verdict, name)["memory_growth"] for name in variants] == ["held", "violated", "violated"]
    assert finding(verdict, "objects", "memory_growth")["value"] == 5
    assert finding(verdict, "memory", "memory_growth")["value"] == pytest.approx(10e6, rel=0.1)


def test_a_crash_names_its_own_rank_and_not_a_peer():
    code, verdict = run(one_variant("crash", bug={"error": "ZeroDivisionError: planted"}, PLANT_RANK="2"))

    assert where(verdict) == ("crash", 2, "optimizer", 2)
    assert (code, verdict["status"], verdict["cause"]["kind"]) == (0, "reproduced", "error")


@pytest.mark.parametrize(("fault", "message"), [("segfault", "SIGSEGV"), ("exit", "exit code 0")])
def test_a_rank_that_dies_without_a_word_is_a_crash(fault, message):
    code, verdict = run(one_variant(fault, bug={"error": "something else"}))

    assert where(verdict) == ("crash", 1, "optimizer", 2)
    assert verdict["failures"]["only"]["message"] == message
    assert (code, verdict["status"]) == (1, "failed_differently")


@pytest.fixture
def small_cgroup():
    with limited_cgroup(100 * 2**20) as group:
        yield group


def test_an_out_of_memory_kill_is_never_the_bug(small_cgroup):
    code, verdict = run(one_variant("oom", bug={"violates": ["completes"]}, PLANT_CGROUP=str(small_cgroup)))

    assert where(verdict) == ("oom_kill", 1, "optimizer", 2)
    assert (code, verdict["status"]) == (3, "inconclusive")


def test_a_hang_has_every_ranks_stack():
    code, verdict = run(one_variant("hang", timeout=25))

    assert where(verdict) == ("hang", 1, "optimizer", 2)
    stacks = verdict["failures"]["only"]["stacks"]
    assert ["sleep_for_ever" in stacks[rank] for rank in "012"] == [False, True, False]
    assert all("run_rank" in stack for stack in stacks.values())
    assert code == 1
    assert "in sleep_for_ever" in repro("judge", "out").stdout


def test_a_rank_that_still_computes_may_only_be_slow():
    code, verdict = run(one_variant("spin", timeout=25))

    assert where(verdict) == ("timeout", 1, "optimizer", 2)
    assert json.loads(Path("out/records/only/values/rank-1/exit.json").read_text())["code"] == -signal.SIGSEGV
    assert code == 3


def test_a_failure_in_the_control_does_not_set_the_status():
    variants = {"first": {}, "second": {"flags": {"seed": 1}, "env": planted("crash", PLANT_STEP="5")}}

    code, verdict = run(write_case(variants=variants, start="own", bug={"violates": ["weights"]}))

    assert (code, results(verdict, "second")["completes"]) == (0, "held")
    assert set(results(verdict, "second", "control").values()) == {"inconclusive"}
    assert "ZeroDivisionError" in verdict["cause"]["summary"]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_host(number, tmp_path):
    command = [*REPRO, "run", str(one_variant("hang")), "--out", "out"]
    host = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: Path("out/records/only/values/rank-1/main/steps.jsonl").exists() or host.poll() is not None)
        started = psutil.Process(host.pid).children(recursive=True)
    finally:
        host.send_signal(number)
        host.wait()

    assert len(started) > 3
    if number == signal.SIGINT:
        assert host.returncode == 130
        assert not any(map(alive, started))
    wait_for(lambda: not any(map(alive, started)))
    assert json.loads(repro("judge", "out", "--json").stdout)["status"] == "inconclusive"


def test_two_runs_at_once_keep_apart():
    command = [*REPRO, "run", str(write_case(variants={"only": {}}, invariants=[]))]

    hosts = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]

    assert [host.wait() for host in hosts] == [0, 0]
    assert len(list(Path("runs").glob("*/verdict.json"))) == 2
