"""Times the whole verdict of thunder-866 against the two torchrun commands that only train its variants."""

import json
import socket
from pathlib import Path
from statistics import median

from benchmarks.speed.timing import REPRO, against, assert_controls_held, timed
from benchmarks.tables import heading, row
from repro.stack.lock import base_lock
from repro.stack.spec import shipped_stack
from repro.stack.venv import ensure_venv

TARGET = 0.65


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the median ratio meets the target."""
    variants = json.loads(timed(REPRO, "show", "thunder-866", "--scale=cpu", "--json").output)["variants"]
    stack, job = shipped_stack(variants["eager"]["stack"]), variants["eager"]["jobs"]["values"]
    torchrun = ensure_venv(base_lock(stack, print), stack.spec.python, print).with_name("torchrun")
    heading("Round", *(f"torchrun, {name}" for name in variants), "`repro run`", "Ratio")
    ratios = []
    for number in range(1, rounds + 1):
        plain = [_time_by_hand(torchrun, job["ranks"], name, job["model"]["config"]) for name in variants]
        ours = _time_repro_run(folder / f"run-{number}")
        ratios.append(ours / sum(plain))
        row(number, *(f"{seconds:.1f} s" for seconds in (*plain, ours)), f"{ratios[-1]:.2f}")
    print(f"\nMedian {median(ratios):.2f}; {against(median(ratios) <= TARGET, f'at most {TARGET}')}")
    return median(ratios) <= TARGET


def _time_by_hand(torchrun: Path, ranks: int, variant: str, sizes: dict[str, int]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = [f"--nproc-per-node={ranks}", f"--master-port={free.getsockname()[1]}"]
    script = Path(__file__).with_name("plain.py")
    timing = timed("env", "CUDA_VISIBLE_DEVICES=", torchrun, *options, script, variant, json.dumps(sizes))
    assert "step 10: loss" in timing.output
    return timing.seconds


def _time_repro_run(out: Path) -> float:
    timing = timed(REPRO, "run", "thunder-866", "--scale=cpu", "--json", "--out", out)
    assert_controls_held(timing.output)
    assert (out / "report.html").exists()
    return timing.seconds
