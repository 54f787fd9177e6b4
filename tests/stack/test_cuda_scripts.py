"""CUDA scripts on the virtual GPU: their values, their deadlocks and their own comparisons."""

import json
from pathlib import Path

import pytest

from tests.support import NEWEST, OLDEST, ROOT, finding, run, write_case

pytestmark = pytest.mark.stack

SEMANTICS = """
import torch, torch.distributed as dist
from torch.utils.checkpoint import checkpoint

def check(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29611", rank=rank, world_size=2)
    assert (dist.get_backend(), torch.cuda.device_count()) == ("nccl", 2)
    total = torch.full((3,), rank + 1.0, device="cuda")
    assert total.device == torch.device("cuda", rank)
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(total, async_op=True)
    torch.cuda.synchronize()
    assert total.tolist() == [3, 3, 3]
    try:
        total + torch.ones(3)
    except RuntimeError as error:
        assert "same device" in str(error)
    else:
        raise AssertionError("two devices were mixed")

    cpu_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(first, torch.rand(4, device="cuda")) and not torch.equal(first, second)
    assert torch.equal(cpu_state, torch.get_rng_state())
    ones = torch.ones(64, device="cuda", requires_grad=True)
    dropped = checkpoint(torch.nn.Dropout(), ones, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(dropped.sum(), ones)[0], dropped)

    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.RMSNorm(4))
    images, gradients = torch.randn(3, 2, 6, 6), []
    for device in ("cpu", "cuda"):
        hidden = model.to(device)(images.to(device))
        loss = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).sin().sum()
        gradients.append([gradient.cpu() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    many = torch.full((1 << 22,), 0.1, device="cuda")
    for norm in (many.norm(), *torch._foreach_norm([many]), many.half().norm(dtype=torch.float32) * 0.1 / 0.0999756):
        assert norm.dtype == torch.float32 and abs(norm.item() / 204.8 - 1) < 1e-6
    assert torch.compile(lambda x: x * 2 + 1)(total).tolist() == [7, 7, 7]
    doubled = torch._inductor.compile(torch.fx.symbolic_trace(lambda x: x * 2), [total])
    assert doubled(total).tolist() == [6, 6, 6]
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(check, nprocs=2)
"""
COLLECTIVES = """
import os, sys, time, torch, torch.distributed as dist
mode, rank = sys.argv[1], int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
first, second, values = dist.new_group(), dist.new_group(), torch.ones(4, device="cuda")
if mode == "crossed" and rank == 0:
    dist.all_reduce(values, group=first)
if mode == "crossed" and rank == 1:
    dist.broadcast(values, 0, group=second)
if mode == "slow":
    work = dist.all_reduce(values, group=second, async_op=True) if rank else None
    time.sleep(22 * rank)
    dist.all_reduce(values, group=first)
    (work or dist.all_reduce(values, group=second, async_op=True)).wait()
if mode == "sizes":
    dist.all_reduce(torch.ones(4 + 4 * rank, device="cuda"))
"""
FUSED_ATTENTION = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
torch.manual_seed(0)
state = torch.cuda.get_rng_state()
query, key, value, bias = *torch.randn(3, 2, 4, 24, 16).half(), torch.randn(2, 4, 24, 24).half()
for backend, inputs, options in [
    (SDPBackend.FLASH_ATTENTION, (query, key[:, :2], value[:, :2]), {"is_causal": True, "enable_gqa": True}),
    (SDPBackend.EFFICIENT_ATTENTION, (query, key, value, bias), {"scale": 0.5}),
    (SDPBackend.EFFICIENT_ATTENTION, (query[:, :, :9], key, value), {"is_causal": True}),
    (SDPBackend.CUDNN_ATTENTION, (query, key, value), {}),
]:
    results = []
    for device, selected in (("cpu", SDPBackend.MATH), ("cuda", backend)):
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        with sdpa_kernel(selected):
            output = attend(*leaves, **options)
        results.append([tensor.cpu() for tensor in (output, *torch.autograd.grad(output.sin().sum(), leaves))])
    assert "ScaledDotProduct" in output.grad_fn.name()
    torch.testing.assert_close(*results, rtol=5e-3, atol=5e-3)
assert torch.equal(state, torch.cuda.get_rng_state())
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    attend(*[query.float().cuda()] * 3)
"""
COMPARISON = """
import sys, torch
torch.manual_seed(0)
inputs, weight = torch.randn(32, 256, device="cuda"), torch.randn(256, 8, device="cuda")
whole = inputs @ weight
parts = sum(inputs[:, i : i + 8] @ weight[i : i + 8] for i in range(0, 256, 8)) * float(sys.argv[1])
print("a bfloat16 tensor plays no part:", whole.bfloat16().shape)
assert torch.equal(whole, parts)
"""


def script_case(source, arguments=((),), stack=NEWEST, gpus=None, **keys):
    """A case with a variant for each list of arguments, which is named after its first."""
    Path("script.py").write_text(source)
    script = {"file": "script.py"} | ({"gpus": gpus} if gpus else {})
    variants = {(args or ["only"])[0]: {"script": script | {"args": list(args)}} for args in arguments}
    return write_case(**{"model": None, "flags": None, "invariants": [], "variants": variants, "stack": stack} | keys)


def test_every_wrapper_and_autocast_train_as_on_a_real_gpu():
    code, verdict = run(script_case(Path(__file__).with_name("parallel_script.py").read_text()))

    assert (code, verdict["scale"]) == (0, "virtual-gpu")
    rows = [json.loads(line) for line in verdict["output"]["only"]["0"].splitlines() if line.startswith("{")]
    losses = {name: values for row in rows for name, values in row.items()}
    on_h200 = json.loads((ROOT / "tests" / "data" / "parallel_script_losses.json").read_text())
    assert losses.keys() == {"cpu", *on_h200}
    for name, expected in on_h200.items():
        rounding = {"bfloat16": 2**-7, "float16": 2**-10}.get(name, 1e-5)
        assert losses[name] == pytest.approx(expected, rel=rounding), name
    assert losses["cpu"] != pytest.approx(losses["bfloat16"], rel=1e-5)
    assert "gloo stood in for NCCL" in verdict["notes"]


@pytest.mark.parametrize("stack", [OLDEST, NEWEST])
def test_spawned_ranks_get_the_devices_streams_and_random_numbers_of_cuda(stack):
    code, verdict = run(script_case(SEMANTICS, stack=stack, gpus=2, gpus_per_node=1, sandbox=True))

    assert code == 0, verdict["failures"]
    assert any("aot_eager stood in for Inductor" in note for note in verdict["notes"])


def test_a_deadlock_and_collectives_that_differ_are_hangs_and_a_slow_rank_is_not():
    case = script_case(COLLECTIVES, [["slow"], ["crossed"], ["sizes"]], bug={"hangs": True})
    code, verdict = run(case, "--jobs", 3)

    assert (code, verdict["status"], finding(verdict, "slow", "completes")["result"]) == (0, "reproduced", "held")
    summary = finding(verdict, "crossed", "completes")["summary"]
    assert "rank 0 waits in all_reduce of 4 float32 at script.py:8" in summary
    assert "rank 1 waits in broadcast of 4 float32 at script.py:10" in summary
    assert "4 float32 at script.py:17 on rank 0 and all_reduce of 8" in verdict["failures"]["sizes"]["collectives"]


@pytest.mark.parametrize(("factor", "is_rounding"), [("1", True), ("1.001", False)])
def test_a_failed_comparison_is_called_rounding_only_within_the_noise_of_its_dtype(factor, is_rounding):
    _, verdict = run(script_case(COMPARISON, [[factor]], gpus_per_node=1, bug={"mismatch": True}))

    assert (verdict["status"], "only rounding" in verdict["reason"]) == ("reproduced", is_rounding)
    assert bool(verdict["assessment"]) == is_rounding
    assert verdict["failures"][factor]["comparison"]["dtype"] == "float32"
    for report in ("report.md", "report.html", "report.txt", "junit.xml"):
        assert "plays no part: torch.Size([32, 8])" in Path("out", report).read_text()


def test_the_output_of_tensor_parallelism_is_measured_when_its_comparison_fails():
    source = """
import copy, torch
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.distributed.tensor import Replicate
mesh = torch.distributed.init_device_mesh("cuda", (2,))
torch.manual_seed(0)
plain, inputs = torch.nn.Linear(256, 8, device="cuda"), torch.randn(32, 256, device="cuda")
split = parallelize_module(copy.deepcopy(plain), mesh, RowwiseParallel(input_layouts=Replicate()))
whole, parts = plain(inputs), split(inputs)
assert torch.equal(whole, parts)
"""
    _, verdict = run(script_case(source, bug={"mismatch": True}))
    assert (verdict["status"], verdict["assessment"]["kind"]) == ("reproduced", "rounding")


@pytest.mark.parametrize(
    "needs_a_gpu",
    [
        "torch.nn.LSTMCell(2, 2).cuda()(torch.ones(1, 2).cuda())",
        "dist.init_process_group('nccl', device_id=torch.device('cuda:0')); dist.split_group(split_ranks=[[0]])",
    ],
    ids=["a kernel", "a split communicator"],
)
def test_what_only_a_gpu_can_do_is_inconclusive_even_if_the_script_catches_errors(needs_a_gpu):
    source = f"""
import torch, torch.distributed as dist
try:
    {needs_a_gpu}
except Exception:
    print("result: 0")
"""
    code, verdict = run(script_case(source, gpus_per_node=1, bug={"prints": "result: 0"}))
    assert (code, "needs a real GPU" in finding(verdict, "only", "completes")["summary"]) == (3, True)


def test_its_memory_is_measured_at_full_size_as_rank_0():
    source = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
shard = torch.zeros(int(sys.argv[1]) * 10**9 // dist.get_world_size(), dtype=torch.uint8, device="cuda")
whole = shard.new_empty(len(shard) * dist.get_world_size())
dist.all_gather_into_tensor(whole, shard)
print("first:", whole[0].item())
assert "TORCH_NCCL_AVOID_RECORD_STREAMS" not in os.environ, "the benchmark's variable would change its memory"
del whole
torch.cuda.reset_peak_memory_stats()
"""
    bug = {"error": "CUDA out of memory"}
    _, verdict = run(
        script_case(source, [["40"], ["96"]], stack="2024-09", gpus_per_node=8, gpu="H100", bug=bug), "--jobs", 2
    )

    fits, too_large = verdict["memory"]
    assert verdict["status"] == "reproduced", verdict["findings"]
    assert (fits["peak"]["allocated"], too_large["needed"]) == pytest.approx((45e9, 108e9), rel=1e-3)


def test_fused_attention_computes_the_plain_formula_and_refuses_what_a_gpu_refuses():
    bug = {"error": "No available kernel", "raised_at": "attend(*[query.float().cuda()] * 3)"}

    code, verdict = run(script_case(FUSED_ATTENTION, bug=bug))

    assert (code, verdict["status"]) == (0, "reproduced"), verdict["findings"]


def test_fused_attention_is_inconclusive_where_only_its_kernel_knows_the_result():
    source = """
import sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
query = torch.randn(1, 1, 8, 16, device="cuda")
options = {"dropout": {"dropout_p": 0.5}, "masked": {"attn_mask": torch.zeros(8, 8, device="cuda").bool()}}
with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
    torch.nn.functional.scaled_dot_product_attention(query, query, query, **options[sys.argv[1]])
"""

    code, verdict = run(script_case(source, [["dropout"], ["masked"]]))

    assert code == 3
    assert "with dropout" in finding(verdict, "dropout", "completes")["summary"]
    assert "sees no key" in finding(verdict, "masked", "completes")["summary"]
