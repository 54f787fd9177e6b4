"""The order of launches, and which run side by side. A function that writes records stands in for the launcher."""

import json
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.launch.machine import Machine
from repro.protocol import records
from repro.protocol.io import write_json
from repro.run import scheduler
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.scheduler import Scheduler, concurrency
from repro.stack.interpreter import Interpreter
from tests.support import write_case
from tests.synthetic import LAPTOP, ONE_GPU, prepare
from tests.unit.test_virtual_gpu import write_measured

MEMORY = {"check": "peak_memory", "max_ratio": 1.1}
FSDP = {"distributed_mode": "fsdp"}


def schedule(plan, launch, monkeypatch):
    """Run the plan here with `launch(job, folder)` as the launcher, and return the lines that were shown."""
    launcher, lines = SimpleNamespace(launch=lambda request, _: launch(request.job, request.folder)), []
    monkeypatch.setattr(scheduler, "launcher_of", lambda site: launcher)
    installed = replace(plan.variants[0].resolved_stack, interpreter=Interpreter(Path("python"), isolated=True))
    Scheduler(plan.with_stack(installed), Path(), SimpleNamespace(say=lines.append, status=print)).run()
    return lines


def test_the_variants_of_the_claims_run_first_and_their_result_is_shown(monkeypatch):
    bug = {"violates": [{"check": "peak_memory", "variant": "third"}]}
    case = write_case(variants={"first": {}, "second": {}, "third": {}}, invariants=[MEMORY], bug=bug)
    order = []

    def launch(job, folder):
        order.append(folder.parent.name)
        write_measured(folder, job, 20e9 if folder.parent.name == "third" else 10e9)

    lines = schedule(make_plan(RunOptions(str(case), jobs=1), LAPTOP), launch, monkeypatch)

    assert order == ["first", "third", "second"]
    shown = [line for line in lines if line.startswith("So far")]
    assert shown[0].startswith("So far: peak_memory violated for third") and "is reproduced" in shown[1]


def test_out_of_memory_beside_a_neighbour_is_tried_alone_and_then_at_three_depths(monkeypatch):
    calls, together = [], threading.Barrier(2, timeout=60)

    def launch(job, folder):
        calls.append("/".join(folder.parts[-2:]))
        if folder.name == "memory" and calls.count(calls[-1]) == 1:
            together.wait()
        write_json(folder / records.JOB, job)
        write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=1))
        if folder.parts[-2:] == ("second", "memory"):
            write_json(folder / "rank-0" / records.OUTCOME, records.Outcome(1, "OutOfMemoryError: CUDA out of memory"))
        else:
            write_json(folder / "rank-0/main" / records.SUMMARY, {})

    plan = make_plan(RunOptions(str(write_case(flags=FSDP, invariants=[MEMORY])), jobs=2), ONE_GPU)

    schedule(plan, launch, monkeypatch)

    assert calls[2:] == ["second/memory", *(f"second/memory-{layers}-layers" for layers in (2, 3, 4))]


@pytest.mark.parametrize(
    ("keys", "launches"),
    [
        ({}, 2),
        ({"options": {"jobs": 1}}, 1),
        ({"timeout": 60}, 1),
        ({"cpu_config": {"n_embd": 2048}}, 1),
        ({"invariants": ["loss", "memory_growth"]}, 1),
        ({"machine": Machine(0, 10**11, spare_bytes=2 * 10**9)}, 1),
        ({"machine": ONE_GPU}, 1),
    ],
)
def test_only_light_launches_run_side_by_side_unasked(keys, launches):
    assert concurrency(prepare(**keys)) == launches


def test_a_workload_runs_alone_unasked():
    assert concurrency(make_plan(RunOptions("pytorch-162338"), LAPTOP)) == 1


@pytest.mark.parametrize(
    ("ended", "passes", "tries"),
    [("exited", [], [1, 0]), ("exited", ["main"], [1, 0]), ("node_failed", [], [1])],
    ids=["at once", "in calibration", "with its node"],
)
def test_a_kill_for_memory_beside_a_neighbour_is_tried_alone(ended, passes, tries, monkeypatch):
    running, neighbours, together = set(), [], threading.Barrier(2, timeout=60)

    def launch(job, folder):
        running.add(name := folder.parent.name)
        first_try = len(neighbours) < 2
        if first_try:
            together.wait()
        neighbours.append((name, len(running) - 1))
        if first_try:
            together.wait()
        write_json(folder / records.JOB, job)
        killed = records.LaunchRecord(ended, code=-9, oom_kills=1)
        write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=0) if name == "first" else killed)
        for rank in range(job.ranks):
            for role in ["main"] if name == "first" else passes:
                write_json(records.rank_folder(folder, rank) / role / records.SUMMARY, {})
        running.remove(name)

    plan = make_plan(RunOptions(str(write_case(invariants=["weight_shapes"]))), LAPTOP)

    schedule(plan, launch, monkeypatch)

    assert [count for name, count in neighbours if name == "second"] == tries
    assert json.loads(Path("records/second/values", records.LAUNCH).read_text())["ended"] == ended
