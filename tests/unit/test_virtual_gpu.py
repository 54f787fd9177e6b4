"""Planning for the virtual GPU, and judging its records. tests/stack has the live tests."""

import json
from pathlib import Path
from typing import get_args

import pytest

from repro.analysis.memory import sentence_about, surplus
from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.virtual_gpu import GPUS, GpuName
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.search.probe import has_layers_to_spare, quicker
from tests.support import finding
from tests.synthetic import LAPTOP, ONE_GPU, prepare, verdict_of

RATIO = {"check": "peak_memory", "max_ratio": 1.1}
OUT_OF_MEMORY = {"error": "CUDA out of memory", "shows_at": ["virtual-gpu"]}
H100_BYTES = GPUS["H100"].memory_bytes


def test_every_gpu_has_its_row():
    assert list(GPUS) == list(get_args(GpuName))


@pytest.mark.parametrize(
    ("keys", "machine", "scale"),
    [
        ({"invariants": [RATIO]}, LAPTOP, "virtual-gpu"),
        ({"invariants": ["completes"], "bug": OUT_OF_MEMORY}, LAPTOP, "virtual-gpu"),
        ({"gpu": "H200"}, LAPTOP, "virtual-gpu"),
        ({"gpu_memory": "80 GB"}, LAPTOP, "cpu"),
        ({"invariants": ["memory_growth", {"check": "step_time", "max_ratio": 2}]}, LAPTOP, "cpu"),
        ({"invariants": [RATIO]}, ONE_GPU, "one-gpu"),
    ],
)
def test_a_run_takes_the_virtual_gpu_where_the_case_needs_it(keys, machine, scale):
    assert prepare(machine=machine, **keys).scale == scale


def test_memory_is_measured_at_full_size_and_values_as_at_scale_cpu():
    keys = {"invariants": ["loss", RATIO], "nodes": 2, "gpus_per_node": 8, "gpu": "l40s", "gpu_memory": "40 GB"}
    values, memory = (launch.job for launch in prepare(**keys).variants[0].launches)

    assert values == make_plan(RunOptions("case.yaml", "cpu"), LAPTOP).variants[0].launches[0].job
    assert (memory.ranks, memory.processes, memory.model.config) == (16, 1, {"n_layer": 1})
    assert (memory.virtual_gpu.name, memory.virtual_gpu.memory_bytes, memory.uses_real_gpu) == ("L40S", 40e9, False)


@pytest.mark.parametrize(("check", "is_doubted"), [("loss", False), ("peak_memory", True), ("memory_growth", True)])
def test_shows_at_cpu_counts_only_for_what_cpu_ranks_run(check, is_doubted):
    plan = prepare(invariants=["loss", "memory_growth", RATIO], bug={"violates": [check], "shows_at": ["cpu"]})
    assert (plan.scale, bool(plan.run_spec().doubts)) == ("virtual-gpu", is_doubted)


def test_a_search_runs_only_the_variants_of_the_claims():
    plan = make_plan(RunOptions("thunder-1176"), LAPTOP)
    claimed = [f"stablecode-{length}/fsdp2-{name}" for length in ("8k", "16k") for name in ("inductor", "thunder")]

    shallow = quicker(plan, 2)

    assert [planned.variant.label for planned in shallow.variants] == claimed
    assert {planned.launches[0].job.model.config["n_layer"] for planned in shallow.variants} == {2}
    assert has_layers_to_spare(plan)
    assert not has_layers_to_spare(prepare(flags={}, invariants=["completes"], bug=OUT_OF_MEMORY))


def write_measured(folder, job, peak):
    write_json(folder / records.JOB, job)
    write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=0))
    main = records.rank_folder(folder, 0) / "main"
    write_json(main / records.MEMORY, records.MemoryRecord({"backward": round(peak)}, round(peak)))
    write_json(main / records.SUMMARY, records.PassSummary([], 0, []))
    steps = [{"step": step, "loss": 0, "samples": [], "seconds": 1} for step in range(1, job.training.steps + 1)]
    (main / records.STEPS).write_text("".join(json.dumps(step) + "\n" for step in steps))


def write_failed(folder, job, error):
    write_json(folder / records.JOB, job)
    write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=1))
    write_json(records.rank_folder(folder, 0) / records.OUTCOME, records.Outcome(1.0, error))
    (records.rank_folder(folder, 0) / records.EVENTS).write_text(
        '{"time":0,"pid":1,"role":"main","phase":"forward","step":1}\n'
    )


def judged(*outcomes, gpu=None, **keys):
    """Each outcome is a peak, an error, or the GiB held and cached at a failed allocation and then the need."""
    plan = prepare({"scale": "virtual-gpu", "gpu": gpu}, **{"invariants": [RATIO]} | keys)
    for planned, outcome in zip(plan.variants, outcomes, strict=True):
        folder, job = Path("records", planned.variant.name), planned.launches[-1].job
        if isinstance(outcome, tuple):
            held = (
                f"{outcome[0]} GiB is allocated by PyTorch, and {outcome[1]} GiB is reserved by PyTorch but unallocated"
            )
            write_failed(folder / "memory", job, f"CUDA out of memory. Tried to allocate 2.00 MiB. {held}")
            write_measured(folder / "memory-unlimited", job, outcome[2])
        else:
            (write_failed if isinstance(outcome, str) else write_measured)(folder / "memory", job, outcome)
    return verdict_of(plan)


@pytest.mark.parametrize(("peak", "result"), [(10.8e9, "held"), (11.02e9, "inconclusive"), (11.2e9, "violated")])
def test_a_ratio_within_the_virtual_gpus_accuracy_of_its_limit_is_not_decided(peak, result):
    assert finding(judged(10e9, peak), "second", "peak_memory")["result"] == result


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        ((78, 0.5, 100e9), "reproduced"),
        ((78.5, 0.1, H100_BYTES - 0.5e9), "inconclusive"),  # Only the estimate of the CUDA context is in its way.
        (H100_BYTES - 2e9, "inconclusive"),  # NCCL's buffers could be.
        (H100_BYTES - 5e9, "not_reproduced"),
        ("ValueError: no", "inconclusive"),
    ],
)
def test_out_of_memory_is_decided_only_beyond_what_is_not_counted(outcome, status):
    assert (
        judged(10e9, outcome, invariants=["completes"], gpu_memory=f"{H100_BYTES} B", bug=OUT_OF_MEMORY)["status"]
        == status
    )


def test_running_out_of_a_smaller_gpu_than_the_reporters_reproduces_nothing():
    verdict = judged(10e9, (43, 0.5, 60e9), gpu="L40S", invariants=["completes"], gpu_memory="80 GB", bug=OUT_OF_MEMORY)

    assert (verdict["status"], verdict["memory"][1]["needed"], verdict["memory"][1]["fits"]) == (
        "inconclusive",
        60e9,
        "no",
    )


def test_two_variants_that_both_run_out_are_compared_by_their_needs():
    verdict = judged((78, 0.5, 100e9), (78, 0.5, 105e9))
    assert finding(verdict, "second", "peak_memory")["result"] == "held"


def test_step_time_stays_inconclusive():
    verdict = judged(1e9, 1e9, invariants=[RATIO, {"check": "step_time", "max_ratio": 1.1}])
    assert "a virtual GPU cannot decide this" in finding(verdict, "second", "step_time")["summary"]


def saved(count, dtype, made_by, size=4096):
    return records.TensorGroup((size // 4,), dtype, count, count * size, "MLP", made_by, "eager", "saved for backward")


def test_tensors_cancel_whatever_their_makers_are_called_and_a_doubtful_maker_is_not_guessed():
    theirs = [saved(3, "float32", "gelu"), saved(2, "int32", "sort")]
    ours = [saved(2, "float32", "erf"), saved(5, "float32", "mul"), saved(2, "int32", "topk"), saved(1, "int8", "gt")]

    extra = surplus(ours, theirs)

    assert extra == [saved(4, "float32", "erf or mul"), saved(1, "int8", "gt")]
    assert "int8" in sentence_about(extra, 5 * 4096) and "int8" not in sentence_about(extra, 4 * 4096)
