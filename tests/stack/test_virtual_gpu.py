"""The CUDA builds of torch on the virtual GPU. These are the live tests of the memory worker."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.stack.cgroups import limited_cgroup
from tests.support import REPRO, ROOT, finding, repro, results, run, write_case, write_workload_case

pytestmark = pytest.mark.stack

CEILING = [{"check": "peak_memory", "max": "1000 GB"}]
WORKLOAD = """
import os
import torch

ROWS = int(os.environ.get("ROWS", 1 << 17))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1024, 1024)

    def forward(self, inputs):
        hidden = self.linear(inputs.expand(ROWS, -1))
        return change(hidden).sum()

def change(hidden):
    return hidden

def build_model():
    return Model()

def make_batch(generator):
    return (torch.randn(1, 1024, generator=generator),)
"""
HIDDEN_BYTES = (1 << 17) * 1024 * 4


def with_change(*lines, **keys):
    """A case on torch 2.4 whose model passes its hidden tensor through these lines."""
    source = WORKLOAD + "\ndef change(hidden):\n" + "".join(f"    {line}\n" for line in lines)
    defaults = {"stack": "2024-09", "gpus_per_node": 1, "variants": {"only": {}}, "invariants": CEILING}
    return write_workload_case(source, **defaults | keys)


def row(verdict, variant):
    return next(row for row in verdict["memory"] if row["variant"] == variant)


@pytest.mark.further_stack
def test_two_layers_of_thunder_1176_show_the_tensors_that_are_saved_in_excess():
    case = yaml.safe_load((ROOT / "cases" / "thunder-1176.yaml").read_text())
    case["matrix"] = {"stablecode-8k": case["matrix"]["stablecode-8k"] | {"variants": list(case["variants"])[:2]}}
    case["bug"]["violates"] = case["bug"]["violates"][:1]
    case |= {"config": {"n_layer": 2}, "variants": dict(list(case["variants"].items())[:2]), "reported": []}
    Path("case.yaml").write_text(yaml.safe_dump(case, sort_keys=False))

    code, verdict = run("case.yaml")

    assert (code, verdict["status"], verdict["scale"]) == (0, "reproduced", "virtual-gpu")
    ours, theirs = row(verdict, "fsdp2-thunder"), row(verdict, "fsdp2-inductor")
    assert (ours["peak"]["allocated"], theirs["peak"]["allocated"]) == pytest.approx((7.354e9, 6.012e9), rel=0.001)
    largest = ours["tensors"][0]
    assert (largest["count"], largest["dtype"], largest["shape"]) == (4, "float32", [1, 8192, 10240])
    assert (largest["executor"], largest["module"], "erf" in largest["made_by"]) == ("torchcompile_cat", "Block", True)
    assert largest["bytes"] > 0.99 * ours["gap"]["size"]
    assert "4 x float32 [1, 8192, 10240]" in verdict["cause"]["summary"]
    assert any(group["executor"] == "inductor" and "gelu" in group["made_by"] for group in theirs["tensors"])
    assert all(
        "virtual H100" in entry["summary"] and "not counted" in entry["summary"] for entry in verdict["findings"]
    )


@pytest.mark.further_stack
@pytest.mark.parametrize("fixed", [False, True], ids=["torch 2.11", "torch 2.13"])
def test_on_cuda_13_a_gap_is_traced_to_the_operator_and_the_module(fixed):
    shipped = yaml.safe_load((ROOT / "cases" / "pytorch-181761.yaml").read_text())
    Path("case.lock.txt").write_text((ROOT / "cases" / "pytorch-181761.lock.txt").read_text())
    case = with_change(
        "for _ in range(int(os.environ['SAVED'])):",
        "    hidden = hidden.tanh()",
        "return hidden",
        stack=shipped["stack"],
        pins=shipped["bug"]["fixed_in"] if fixed else None,
        gpus_per_node=64,
        flags={"max_iters": 2, "distributed_mode": "fsdp2"},
        variants={"lean": {"env": {"SAVED": "1"}}, "keeping": {"env": {"SAVED": "4"}}},
        invariants=[{"check": "peak_memory", "max_ratio": 1.1}],
    )

    code, verdict = run(case)

    assert (code, results(verdict, "keeping")) == (1, {"completes": "held", "peak_memory": "violated"})
    largest = row(verdict, "keeping")["tensors"][0]
    assert largest == {
        "shape": [1 << 17, 1024],
        "dtype": "float32",
        "count": 3,
        "bytes": 3 * HIDDEN_BYTES,
        "module": "Model",
        "made_by": "aten::tanh",
        "executor": "eager",
        "kind": "saved for backward",
    }


def test_out_of_memory_is_torchs_own_error_and_comes_with_the_need():
    case = with_change(
        "return hidden.tanh()",
        env={"ROWS": str(1 << 23)},
        gpu="a100 40gb",
        invariants=["completes"],
        bug={"error": "CUDA out of memory", "shows_at": ["virtual-gpu"]},
    )

    code, verdict = run(case)

    assert (code, verdict["status"]) == (0, "reproduced")
    assert "CUDA out of memory. Tried to allocate 32.00 GiB" in verdict["failures"]["only"]["message"]
    needed = row(verdict, "only")["needed"]
    assert 2 * 32 * 2**30 < needed < 3.01 * 32 * 2**30
    assert f"with no limit it needs {needed / 1e9:.2f} GB" in finding(verdict, "only", "completes")["summary"]

    larger = json.loads(repro("run", case, "--gpu", "H200", "--json", "--out", "larger").stdout)

    assert row(larger, "only")["fits"] == "yes"
    assert row(larger, "only")["peak"]["allocated"] == pytest.approx(needed, rel=0.001)  # cuBLAS's workspaces differ.
    assert larger["status"] == "inconclusive"  # That it fits another GPU does not make the report wrong.


def test_a_branch_on_a_small_mask_is_taken_as_on_a_real_gpu():
    case = with_change(
        "positions = torch.arange(256, device=hidden.device)",
        "mask = (positions[:, None] >= positions).sum(1) > int(os.environ['LEAST'])",
        "assert len(mask.nonzero()) == 256 - int(os.environ['LEAST'])",
        "return hidden if mask.all() else hidden.tanh().tanh().tanh()",
        variants={"all-true": {"env": {"LEAST": "0"}}, "some-false": {"env": {"LEAST": "3"}}},
    )

    code, verdict = run(case)

    assert code == 0
    assert row(verdict, "some-false")["gap"]["by_kind"]["saved for backward"] == pytest.approx(
        3 * HIDDEN_BYTES, rel=1e-3
    )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("torch.fft.fft(hidden)", "does not know the CUDA call cufft"),
        ("hidden[hidden > 0]", "bug.py:27 in change reads a value that the virtual GPU does not compute"),
        ("float(hidden.mean())", "bug.py:27 in change reads a value that the virtual GPU does not compute"),
    ],
)
def test_what_it_cannot_know_is_inconclusive_though_the_model_would_swallow_an_error(line, reason):
    code, verdict = run(with_change("try:", f"    {line}", "except BaseException:", "    pass", "return hidden"))

    assert (code, verdict["status"], verdict["memory"]) == (3, "inconclusive", [])
    assert reason in finding(verdict, "only", "completes")["summary"]


@pytest.mark.parametrize(("steps", "result"), [(1, "inconclusive"), (99, "violated")])
def test_garbage_that_only_the_first_step_leaves_convicts_nobody(steps, result):
    case = with_change(
        "__import__('gc').disable()",
        "change.calls = getattr(change, 'calls', 0) + 1",
        "cycle = [torch.empty_like(hidden) for _ in range(2 * (change.calls <= int(os.environ['STEPS'])))]",
        "cycle.append(cycle)",
        "return hidden",
        variants={"clean": {"env": {"STEPS": "0"}}, "littering": {"env": {"STEPS": str(steps)}}},
        invariants=[{"check": "peak_memory", "max_ratio": 1.1}],
    )

    peak = finding(run(case)[1], "littering", "peak_memory")

    assert (peak["result"], "1.07 GB of garbage" in peak["summary"]) == (result, steps == 1)


@pytest.mark.further_stack
def test_the_constant_folding_of_an_old_inductor_is_named_as_the_reader_of_a_value():
    flags = {"compile": "inductor", "max_iters": 2, "n_layers": 1, "block_size": 512}
    ceiling = [{"check": "peak_memory", "max": "80 GB"}]
    model = "stablecode-completion-alpha-3b"
    case = write_case(stack="2024-07", model=model, flags=flags, variants={"only": {}}, invariants=ceiling)

    code, verdict = run(case)

    assert (code, results(verdict, "only")) == (3, {"completes": "inconclusive", "peak_memory": "inconclusive"})
    assert "Inductor's constant folding in torch 2.4" in finding(verdict, "only", "completes")["summary"]


def test_a_model_with_experts_is_inconclusive():
    flags = {"distributed_mode": "fsdp", "max_iters": 2, "n_layers": 1, "block_size": 512}
    ceiling = [{"check": "peak_memory", "max": "1 GB"}]
    case = write_case(
        stack="2024-09", model="Mixtral-8x7B-v0.1", flags=flags, variants={"only": {}}, invariants=ceiling
    )

    code, verdict = run(case)

    assert (code, results(verdict, "only")) == (3, {"completes": "inconclusive", "peak_memory": "inconclusive"})
    assert "as an MoE router would" in finding(verdict, "only", "completes")["summary"]


def test_values_come_from_cpu_ranks_beside_memory_from_the_virtual_gpu():
    case = write_workload_case(
        stack="2024-09",
        flags={"max_iters": 2, "distributed_mode": "ddp"},
        variants={"ddp": {}, "fsdp": {"flags": {"distributed_mode": "fsdp"}}},
        invariants=["loss", *CEILING],
        bug={"violates": ["loss"], "shows_at": ["cpu"]},
    )

    _, verdict = run(case)

    assert (verdict["scale"], verdict["status"]) == ("virtual-gpu", "not_reproduced")
    assert results(verdict, "fsdp") == {"completes": "held", "loss": "held", "peak_memory": "held"}
    assert "virtual" not in finding(verdict, "fsdp", "loss")["summary"]


def test_a_rank_whose_host_memory_runs_away_is_stopped_before_the_kernel_stops_it():
    run(with_change("return hidden"))  # Installing the stack would not fit in the group.
    case = with_change("hoard = []", "while True:", "    hoard.append(bytearray(b'x') * 10**7)")

    with limited_cgroup(3 * 10**9) as group:
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
        result = subprocess.run([*join, *REPRO, "run", case, "--json", "--out", "limited"], stdout=subprocess.PIPE)

    failure = json.loads(result.stdout)["failures"]["only"]
    assert (result.returncode, failure["kind"]) == (3, "host_oom")
    assert "it was stopped when it held" in failure["message"]


@pytest.mark.long
def test_thunder_on_the_newest_stack_is_judged_by_the_executors_that_its_gpu_had():
    variants = {"eager": {}, "thunder": {"flags": {"compile": "thunder_jit"}}}
    flags = {"max_iters": 2, "n_layers": 1, "distributed_mode": "ddp"}
    ceiling = {"check": "peak_memory", "max": "1 MB"}
    case = write_case(stack="2026-07", model="pythia-70m", flags=flags, variants=variants, invariants=["loss", ceiling])

    _, verdict = run(case, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")

    assert results(verdict, "thunder") == {"completes": "held", "loss": "held", "peak_memory": "violated"}
    assert verdict["devices"] == ["NVIDIA H100 80GB HBM3 (virtual)"]


@pytest.mark.long
def test_thunder_1176_gives_the_reports_figures():
    code, verdict = run("thunder-1176")

    assert (code, verdict["status"]) == (0, "reproduced")
    # The reporter's figure for Llama under ThunderFX has garbage in it: see docs/virtual-gpu.md.
    rows = [row for row in verdict["memory"] if (row["cell"], row["variant"]) != ("llama-3-8b", "fsdp2-thunder")]
    sharded = [row for row in rows if row["variant"].startswith("fsdp2") and row["reported"] != "OOM"]
    assert [row["peak"]["allocated"] for row in sharded] == pytest.approx(
        [row["reported"] for row in sharded], rel=0.005
    )
    assert (len(sharded), verdict["failures"]["stablecode-16k/fsdp2-thunder"]["kind"]) == (4, "device_oom")


@pytest.mark.long
def test_the_fix_of_thunder_1176_passes_and_its_guard_holds():
    assert repro("run", "thunder-1176", "--fixed", "--out", "fixed").returncode == 0
    assert repro("run", "thunderfx-fsdp2-memory", "--out", "guard").returncode == 0
