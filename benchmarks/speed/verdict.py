"""The whole verdict of thunder-866 against the two torchrun commands that only train its variants."""

import json
import socket
from pathlib import Path
from statistics import median

from benchmarks.speed.timing import REPRO, against, timed
from benchmarks.tables import heading, row
from repro.stack.lock import base_lock
from repro.stack.spec import shipped_stack
from repro.stack.venv import ensure_venv

TARGET = 0.6


def measure(folder: Path, rounds: int) -> bool:
    variants = json.loads(timed(REPRO, "show", "thunder-866", "--scale=cpu", "--json").output)["variants"]
    stack, job = shipped_stack(variants["eager"]["stack"]), variants["eager"]["jobs"]["values"]
    torchrun = ensure_venv(base_lock(stack, print), stack.spec.python, print).with_name("torchrun")
    heading("Round", *(f"torchrun, {name}" for name in variants), "`repro run`", "Ratio")
    ratios = []
    for number in range(1, rounds + 1):
        plain = [_plain(torchrun, job["ranks"], name, job["model"]["config"]) for name in variants]
        ours = _whole(folder / f"run-{number}")
        ratios.append(ours / sum(plain))
        row(number, *(f"{each:.1f} s" for each in (*plain, ours)), f"{ratios[-1]:.2f}")
    print(f"\nMedian {median(ratios):.2f}; {against(median(ratios) <= TARGET, f'at most {TARGET}')}")
    return median(ratios) <= TARGET


def _plain(torchrun: Path, ranks: int, variant: str, sizes: dict[str, int]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = [f"--nproc-per-node={ranks}", f"--master-port={free.getsockname()[1]}"]
    script = Path(__file__).with_name("plain.py")
    done = timed("env", "CUDA_VISIBLE_DEVICES=", torchrun, *options, script, variant, json.dumps(sizes))
    assert "step 10: loss" in done.output
    return done.seconds


def _whole(out: Path) -> float:
    done = timed(REPRO, "run", "thunder-866", "--scale=cpu", "--json", "--out", out)
    controls = [each for each in json.loads(done.output)["findings"] if each["role"] == "control"]
    assert {(each["result"], each["limit_from"]) for each in controls} == {("held", "calibration")}
    assert (out / "report.html").exists()
    return done.seconds
