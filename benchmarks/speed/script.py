"""Times `repro triage` of a CUDA script beside plain torchrun of the same script on the CPU."""

from pathlib import Path
from statistics import median

from benchmarks.speed.timing import REPRO, against, timed
from benchmarks.tables import heading, row
from repro.stack.lock import base_lock
from repro.stack.spec import shipped_stack
from repro.stack.venv import ensure_venv

STACK, MOST_EXTRA_SECONDS = "2026-07", 10
SCRIPT = """\
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
fully_shard(model, mesh=dist.init_device_mesh("cuda", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10):
    model(torch.randn(8, 64, device="cuda")).square().mean().backward()
    optimizer.step()
print("steps:", step + 1)
dist.destroy_process_group()
"""


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the target is met."""
    stack = shipped_stack(STACK)
    python = ensure_venv(base_lock(stack, print), stack.spec.python, print)
    (on_cpu := folder / "on_cpu.py").write_text(SCRIPT.replace('"nccl"', '"gloo"').replace('"cuda"', '"cpu"'))
    (report := folder / "report.md").write_text(f"# A report\n\n```\n{SCRIPT}```\n\nIt prints\n\n```\nsteps: 10\n```\n")
    heading("Round", "torchrun on the CPU", "`repro triage`", "Difference")
    differences = []
    for number in range(1, rounds + 1):
        plain = timed(python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", on_cpu).seconds
        triage = timed(REPRO, "triage", report, f"--stack={STACK}", f"--out={folder / f'triage-{number}'}").seconds
        differences.append(triage - plain)
        row(number, f"{plain:.1f} s", f"{triage:.1f} s", f"{differences[-1]:.1f} s")
    met = median(differences) <= MOST_EXTRA_SECONDS
    print(f"\nThe median difference is {median(differences):.1f} s. {against(met, f'At most {MOST_EXTRA_SECONDS} s')}")
    return met
