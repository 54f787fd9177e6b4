import os
from pathlib import Path

import pytest

from repro.launch.machine import Machine, this_machine
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.prepare import check_site
from tests.support import NEWEST, write_case, write_site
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
    by_name = jobs(prepare(machine=ONE_GPU, gpus_per_node=8, flags=FSDP, invariants=["loss", MEMORY]))
    memory, values = by_name["memory"], by_name["values"]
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
    resolved = [
        (variant.label, variant.config, variant.resolved_flags.training.seed) for variant in plan.loaded.variants
    ]
    assert resolved == [("short/first", {"block_size": 64}, 2), ("short/second", {}, 1), ("long/second", {}, 1337)]


def test_nvfuser_is_installed_only_for_gpus():
    versions = [
        prepare(machine=machine, stack=NEWEST).variants[0].resolved_stack.versions for machine in (LAPTOP, ONE_GPU)
    ]
    assert ["nvfuser-cu128-torch210" in packages for packages in versions] == [False, True]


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


def test_a_stage_returns_a_new_plan_and_leaves_the_old_one():
    plan = make_plan(RunOptions(str(write_case()), site=write_site(runtime="docker")), LAPTOP)

    checked = check_site(plan, print)

    assert (plan.skip_reason, "does not answer" in checked.skip_reason) == (None, True)


def test_a_plan_gives_the_reason_of_the_variant_that_cannot_run_and_not_of_its_reference():
    plan = prepare(variants={"first": {}, "second": {"flags": {"distributed_mode": "fsdp2"}}})

    assert plan.variants[0].skip_reason == "not run, since second cannot run"
    assert plan.skip_reason.startswith("FSDP2 does not run on the CPU")
