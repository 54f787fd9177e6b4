"""The judge on real GPU records, as they are and with one thing altered."""

import json
import shutil
from pathlib import Path

import pytest

from repro.protocol.io import to_jsonable
from repro.run.folder import judge_folder
from tests.support import finding, gpu_run, repro


def verdict(folder="run"):
    return to_jsonable(judge_folder(Path(folder)).verdict)


def copy(name):
    shutil.copytree(gpu_run(name), "run")


def alter(pattern, change):
    paths = list(Path("run").glob(pattern))
    assert paths
    for path in paths:
        data = json.loads(path.read_text())
        change(data)
        path.write_text(json.dumps(data))


def ask(**changes):
    alter("run.json", lambda run: run["question"].update(changes))


def scale_peaks(launch, factor):
    def change(memory):
        memory["peaks"] = {phase: round(size * factor) for phase, size in memory["peaks"].items()}

    alter(f"records/{launch}/rank-*/main/memory.json", change)


def row(judged, variant, cell=None):
    return next(entry for entry in judged["memory"] if (entry["cell"], entry["variant"]) == (cell, variant))


@pytest.mark.parametrize("cell", ["stablecode-8k", "stablecode-16k", "llama-3-8b"])
@pytest.mark.parametrize(("variant", "share"), [("fsdp2-inductor", 0.005), ("fsdp1-inductor", 0.01)])
def test_one_gpu_gives_the_figures_of_eight(cell, variant, share):
    memory = row(verdict(gpu_run("thunder-1176")), variant, cell)
    assert memory["peak"]["allocated"] == pytest.approx(memory["reported"], rel=share)
    assert sum(memory["by_kind"].values()) == memory["peak"]["allocated"]
    assert memory["by_kind"]["unattributed"] < 0.01 * memory["peak"]["allocated"]


def test_a_pass_on_other_versions_does_not_close_thunder_1176():
    result = repro("judge", gpu_run("thunder-1176"))
    assert result.returncode == 3
    assert "these are not the case's versions" in " ".join(result.stdout.split())
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["stablecode-8k/fsdp2-thunder", "35.21", "37.79", "held", "yes", "56.69", "violated", "-37.88%"] in lines
    assert ["single-gpu/thunder-alone", "~71.82", "yes", "77.02", "-6.75%"] in lines


def test_the_reporters_gap_would_reproduce_but_not_without_nvfuser():
    copy("thunder-1176")
    scale_peaks("stablecode-8k/fsdp2-thunder/memory", 1.6)
    assert verdict()["status"] == "failed_differently"
    scale_peaks("stablecode-16k/fsdp2-thunder/memory", 1.6)
    assert verdict()["status"] == "reproduced"
    assert verdict()["failures"]["stablecode-16k/fsdp2-thunder"]["kind"] == "would_not_fit"
    for folder in Path("run").glob("records/*/fsdp2-thunder/memory/rank-0"):
        (folder / "executors-missing.json").write_text('["nvfuser"]')
    assert verdict()["status"] == "inconclusive"


def test_a_real_excess_trips_the_ratio_and_is_explained():
    judged = verdict(gpu_run("no-fusion"))
    gap = row(judged, "unfused")["gap"]
    assert (judged["status"], judged["cause"]["kind"]) == ("reproduced", "memory")
    assert (next(iter(gap["by_kind"])), gap["by_module"][0]["module"]) == ("saved for backward", "Block")
    assert gap["attributed"] >= 0.9


def test_an_excess_on_another_rank_count_is_not_the_reports():
    copy("no-fusion")
    ask(other_ranks="the report has 8 ranks and this run 2")
    assert verdict()["status"] == "inconclusive"


def test_a_peak_that_the_traced_step_does_not_show_is_unattributed():
    copy("thunderfx-fsdp2-memory")
    assert verdict()["status"] == "not_reproduced"
    scale_peaks("thunder/memory", 1.2)
    assert row(verdict(), "thunder")["gap"]["attributed"] < 0.01


@pytest.mark.parametrize(
    ("cell", "variant", "kind"),
    [
        ("eager", "saved", "saved for backward"),
        ("eager", "optimizer-state", "optimizer state"),
        ("inductor", "optimizer-state", "optimizer state"),
    ],
)
def test_a_planted_retention_has_its_kind(cell, variant, kind):
    gap = row(verdict(gpu_run("planted-retention")), variant, cell)["gap"]
    assert next(iter(gap["by_kind"].items())) == (kind, pytest.approx(2e9, rel=0.05))


def test_three_depths_give_the_full_one_unless_they_bend():
    copy("extrapolation")
    peaks = [row(verdict(), name)["peak"] for name in ("full-depth", "three-depths")]
    assert [peak["basis"] for peak in peaks] == ["measured", "extrapolated"]
    assert peaks[1]["allocated"] == pytest.approx(peaks[0]["allocated"], rel=0.005)

    scale_peaks("three-depths/memory-4-layers", 1.02)
    ask(gpu_memory=25 * 10**9)
    for check in ("peak_memory", "completes"):
        assert "not on a line" in finding(verdict(), "three-depths", check)["summary"]
    assert verdict()["status"] == "inconclusive"


def test_an_extrapolated_figure_near_its_limit_decides_nothing():
    copy("extrapolation")
    ask(invariants=[{"check": "peak_memory", "max_ratio": 1.01}])
    assert verdict()["status"] == "inconclusive"


def test_out_of_memory_is_a_result_with_its_phase_and_bytes():
    judged = verdict(gpu_run("out-of-memory"))
    failure = judged["failures"]["eager"]
    assert (failure["kind"], failure["phase"], failure["requested_bytes"]) == ("device_oom", "forward", 1.25 * 2**30)
    assert (judged["status"], row(judged, "eager")["fits"]) == ("reproduced", "no")


def test_running_out_on_the_reporters_own_gpu_counts_though_cuda_reports_less_than_its_nominal_size():
    copy("out-of-memory")
    environment = json.loads(Path("run/records/eager/memory/rank-0/environment.json").read_text())
    ask(gpu_memory=int(environment["device_bytes"] / 0.985))
    assert "was available here" not in finding(verdict(), "eager", "completes")["summary"]


@pytest.mark.parametrize(
    ("gpu_memory", "result"), [(None, "inconclusive"), (200e9, "violated"), (228e9, "inconclusive"), (300e9, "held")]
)
def test_running_out_on_a_smaller_gpu_than_the_reporters(gpu_memory, result):
    copy("out-of-memory")
    ask(gpu_memory=gpu_memory)
    assert finding(verdict(), "eager", "completes")["result"] == result


@pytest.mark.parametrize(
    ("gpu_memory", "fits", "result"), [(30e9, "no", "violated"), (36e9, "perhaps", "held"), (40e9, "yes", "held")]
)
def test_a_larger_gpu_tells_whether_the_reporters_would_do(gpu_memory, fits, result):
    copy("thunderfx-fsdp2-memory")
    ask(gpu_memory=gpu_memory)
    assert (row(verdict(), "thunder")["fits"], finding(verdict(), "thunder", "completes")["result"]) == (fits, result)


@pytest.mark.parametrize(("ceiling", "result"), [("35 GB", "violated"), ("35 GiB", "held")])
def test_a_ceiling_binds_the_reference_too(ceiling, result):
    copy("thunderfx-fsdp2-memory")
    ask(invariants=[{"check": "peak_memory", "max": ceiling}])
    assert finding(verdict(), "inductor", "peak_memory")["result"] == result


def test_fake_collectives_decide_neither_times_nor_the_memory_of_an_moe_model():
    copy("thunderfx-fsdp2-memory")
    ask(invariants=[{"check": "step_time", "max_ratio": 9}, {"check": "peak_memory", "max_ratio": 9}])
    alter("run.json", lambda run: run["question"]["units"][1].update(has_experts=True))
    for check in ("step_time", "peak_memory"):
        assert "fake collectives" in finding(verdict(), "thunder", check)["summary"]


def test_with_several_ranks_the_worst_counts_with_rank_0_beside_it():
    copy("one-rank")
    shutil.copytree("run/records/thunder/memory/rank-0", "run/records/thunder/memory/rank-1")
    alter("records/thunder/memory/job.json", lambda job: job.update(ranks=2))
    alter("records/thunder/memory/rank-1/main/memory.json", lambda memory: memory["peaks"].update(backward=12 * 10**9))
    peak = finding(verdict(), "thunder", "peak_memory")
    assert peak["result"] == "violated"
    assert peak["summary"].startswith("12.00 GB on rank 1 (9.80 GB on rank 0)")


@pytest.mark.parametrize(("limit", "result"), [(1.1, "held"), (0.95, "inconclusive"), (0.8, "violated")])
def test_step_time_respects_its_noise(limit, result):
    copy("one-rank")
    ask(invariants=[{"check": "step_time", "max_ratio": limit}])
    assert finding(verdict(), "thunder", "step_time")["result"] == result


@pytest.mark.parametrize(
    ("gained", "result"), [(lambda step: 4096 * step, "violated"), (lambda step: 10**9 * (step > 7), "held")]
)
def test_device_memory_that_grows_steadily_is_a_leak_and_one_jump_is_not(gained, result):
    copy("one-rank")
    path = Path("run/records/thunder/memory/rank-0/main/growth.jsonl")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    grown = [sample | {"device_bytes": sample["device_bytes"] + gained(step)} for step, sample in enumerate(samples)]
    path.write_text("".join(f"{json.dumps(sample)}\n" for sample in grown))
    assert finding(verdict(), "thunder", "memory_growth")["result"] == result


def test_values_on_a_gpu_tell_a_miscompile_from_rounding():
    copy("grouped-queries")
    ask(invariants=[{"check": "gradients", "rtol": 0.05}])
    assert [finding(verdict(), name, "gradients")["result"] for name in ("nvfuser", "unfused")] == ["violated", "held"]


def test_an_invariant_with_nothing_to_compare_has_not_held():
    copy("thunderfx-fsdp2-memory")
    alter("run.json", lambda run: run["question"]["units"].pop())
    assert verdict()["status"] == "inconclusive"


def test_a_launch_with_an_unknown_name_is_not_taken_for_a_reduced_depth():
    copy("extrapolation")
    expected = row(verdict(), "three-depths")["peak"]
    shutil.copytree("run/records/three-depths/memory-2-layers", "run/records/three-depths/resume")
    alter("run.json", lambda run: [unit["launches"].append("resume") for unit in run["question"]["units"]])

    assert row(verdict(), "three-depths")["peak"] == expected
    assert finding(verdict(), "three-depths", "completes")["summary"].endswith("at 2, 3 and 4 layers")
