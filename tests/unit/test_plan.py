import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.launch.launchers import local
from repro.launch.machine import Machine, this_machine
from repro.protocol import records
from repro.protocol.io import write_json
from repro.run import scheduler
from repro.run.concurrency import at_once
from repro.run.options import RunOptions
from repro.run.plan import make_plan
from repro.stack.interpreter import Interpreter
from tests.support import NEWEST, write_case
from tests.synthetic import GPUS, LAPTOP, ONE_GPU, prepare

MEMORY = {"check": "peak_memory", "max_ratio": 1.1}
FSDP = {"distributed_mode": "fsdp"}


def jobs(plan):
    return {launch.name: launch.job for launch in plan.variants[0].launches}


@pytest.mark.parametrize(
    ("machine", "nodes", "scale", "backend"),
    [
        (LAPTOP, 1, "cpu", "gloo"),
        (Machine(1, 10**11, 4 * 10**9), 1, "cpu", "gloo"),
        (ONE_GPU, 1, "one-gpu", "gloo"),
        (GPUS, 1, "full", "nccl"),
        (GPUS, 2, "one-gpu", "gloo"),
    ],
)
def test_the_largest_scale_is_the_default(machine, nodes, scale, backend):
    plan = make_plan(RunOptions("thunder-866", nodes=nodes), machine)
    job = jobs(plan)["values"]
    assert (plan.scale, job.backend, job.ranks, bool(job.model.config)) == (scale, backend, 8 * nodes, scale != "full")


def test_memory_and_values_get_a_launch_each():
    found = jobs(prepare(machine=ONE_GPU, gpus_per_node=8, flags=FSDP, invariants=["loss", MEMORY]))
    memory, values = found["memory"], found["values"]
    assert (memory.backend, memory.processes, memory.model.config, memory.measuring.explain) == ("fake", 1, {}, True)
    assert (values.backend, values.processes, values.measuring) == ("gloo", 8, None)
    assert (values.model.config["n_embd"], values.model.config["head_size"]) == (1024, 128)


def test_memory_alone_takes_any_rank_count():
    plan = prepare(machine=ONE_GPU, nodes=64, gpus_per_node=8, flags=FSDP, invariants=[MEMORY])
    assert (plan.scale, [(name, job.ranks) for name, job in jobs(plan).items()]) == ("one-gpu", [("memory", 512)])


def test_a_model_that_fits_is_not_shrunk():
    assert jobs(prepare(machine=ONE_GPU, model="pythia-70m", flags=FSDP))["values"].model.config == {}


def test_a_variant_overrides_its_cell_and_a_cell_the_case():
    matrix = {"short": {"flags": {"block_size": 64, "seed": 1}}, "long": {"variants": ["second"]}}
    variants = {"first": {"flags": {"seed": 2}}, "second": {"flags": {"block_size": None}}}
    plan = prepare(flags={"block_size": 128}, matrix=matrix, variants=variants)
    found = [(each.label, each.config, each.resolved_flags.training.seed) for each in plan.loaded.variants]
    assert found == [("short/first", {"block_size": 64}, 2), ("short/second", {}, 1), ("long/second", {}, 1337)]


def test_nvfuser_is_installed_only_for_gpus():
    versions = [prepare(machine=each, stack=NEWEST).variants[0].resolved_stack.versions for each in (LAPTOP, ONE_GPU)]
    assert ["nvfuser-cu128-torch210" in each for each in versions] == [False, True]


@pytest.mark.parametrize(
    ("visible", "gpus", "free"), [("0,1,2", 2, 100), ("1", 1, 200), ("GPU-bb,7,0", 1, 200), ("", 0, 0)]
)
def test_gpus_are_counted_as_cuda_would(visible, gpus, free, tmp_path, monkeypatch):
    Path("nvidia-smi").write_text(
        "#!/bin/sh\nprintf '0, GPU-aaa, 100, 9.0\\n1, GPU-bbb, 200, 8.0\\n2, GPU-ccc, 300, 7.5\\n'"
    )
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = this_machine()
    assert (machine.gpus, machine.gpu_bytes) == (gpus, free * 2**20)


def test_out_of_memory_beside_a_neighbour_is_tried_alone_and_then_at_three_depths(monkeypatch):
    calls, together = [], threading.Barrier(2, timeout=60)

    def launch(job, folder, *_):
        calls.append("/".join(folder.parts[-2:]))
        if folder.name == "memory" and calls.count(calls[-1]) == 1:
            together.wait()
        write_json(folder / records.JOB, job)
        write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=1))
        if folder.parts[-2:] == ("second", "memory"):
            write_json(folder / "rank-0" / records.OUTCOME, records.Outcome(1, "OutOfMemoryError: CUDA out of memory"))
        else:
            write_json(folder / "rank-0/main" / records.SUMMARY, {})

    monkeypatch.setattr(local, "launch_local", launch)
    plan = make_plan(RunOptions(str(write_case(flags=FSDP, invariants=[MEMORY])), jobs=2), ONE_GPU)
    plan.variants[0].resolved_stack.interpreter = Interpreter(Path("python"), isolated=True)

    scheduler.Queue(plan, Path("records"), SimpleNamespace(say=print, status=print)).run()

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
    assert at_once(prepare(**keys)) == launches


def test_a_workload_runs_alone_unasked():
    assert at_once(make_plan(RunOptions("pytorch-162338"), LAPTOP)) == 1


@pytest.mark.parametrize(
    ("ended", "passes", "tries"),
    [("exited", [], [1, 0]), ("exited", ["main"], [1, 0]), ("node_failed", [], [1])],
    ids=["at once", "in calibration", "with its node"],
)
def test_a_kill_for_memory_beside_a_neighbour_is_tried_alone(ended, passes, tries, monkeypatch):
    running, neighbours, together = set(), [], threading.Barrier(2, timeout=60)

    def launch(job, folder, *_):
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
            for each in ["main"] if name == "first" else passes:
                write_json(records.rank_folder(folder, rank) / each / records.SUMMARY, {})
        running.remove(name)

    monkeypatch.setattr(local, "launch_local", launch)
    plan = make_plan(RunOptions(str(write_case(invariants=["weight_shapes"]))), LAPTOP)
    plan.variants[0].resolved_stack.interpreter = Interpreter(Path("python"), isolated=True)

    scheduler.Queue(plan, Path("records"), SimpleNamespace(say=print, status=print)).run()

    assert [count for name, count in neighbours if name == "second"] == tries
    assert json.loads(Path("records/second/values", records.LAUNCH).read_text())["ended"] == ended
