"""Which scale a run gets, and what a scale means for a job."""

from dataclasses import dataclass
from typing import Literal

from repro.base.text import count, gigabytes
from repro.case.invariants import Scale
from repro.case.load import LoadedCase
from repro.launch.machine import Machine

_BYTES_PER_CPU_RANK = 100e6
"""Below what a forked rank was seen to need, so that only hopeless runs are refused."""


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    backend: Literal["gloo", "nccl"]
    shrunk: bool
    sample_limit: int


_GPUS = Hardware("cuda", "nccl", shrunk=False, sample_limit=1 << 13)
HARDWARE: dict[Scale, Hardware] = {
    "cpu": Hardware("cpu", "gloo", shrunk=True, sample_limit=1 << 20),
    "one-gpu": _GPUS,
    "full": _GPUS,
}


def unavailable(scale: Scale, loaded: LoadedCase, machine: Machine) -> str | None:
    """Why this machine cannot run the case at that scale."""
    ranks = max(variant.meaning.ranks for variant in loaded.variants)
    if scale == "cpu":
        too_many = ranks * _BYTES_PER_CPU_RANK > machine.memory_bytes
        return f"{ranks} ranks do not fit in {gigabytes(machine.memory_bytes)} of memory" if too_many else None
    if scale == "one-gpu":
        return "this version has no scale one-gpu; use cpu or full"
    if machine.gpus < ranks:
        return f"scale full needs {count(ranks, 'GPU')}, and this machine has {machine.gpus or 'none'}"
    if any(variant.nodes > 1 and variant.meaning.ranks > 1 for variant in loaded.variants):
        return "scale full needs several nodes, and the local launcher has one"
    return None


def largest_scale(loaded: LoadedCase, machine: Machine) -> tuple[Scale, str]:
    """The largest scale that the machine offers, and why."""
    reason = unavailable("full", loaded, machine)
    return ("cpu", reason) if reason else ("full", f"this machine has {count(machine.gpus, 'GPU')}")
