"""Which scale a run gets."""

from repro.base.text import count, gigabytes
from repro.case.invariants import Scale
from repro.case.variant import Variant
from repro.contract.records import CONTEXT_BYTES
from repro.launch.machine import Machine

_BYTES_PER_CPU_RANK = 100e6
"""Below what a forked rank needs, so that only hopeless runs are refused."""


def unavailable(scale: Scale, variants: list[Variant], needs_values: bool, machine: Machine) -> str | None:
    """Why this machine cannot run the variants at that scale."""
    ranks = max(variant.meaning.ranks for variant in variants)
    if scale == "cpu":
        too_many = ranks * _BYTES_PER_CPU_RANK > machine.memory_bytes
        return f"{ranks} ranks do not fit in {gigabytes(machine.memory_bytes)} of memory" if too_many else None
    if not machine.gpus:
        return "this machine has no usable GPU"
    if scale == "one-gpu":
        too_many = needs_values and (ranks + 1) * CONTEXT_BYTES > machine.gpu_bytes
        return f"{ranks} ranks cannot share a GPU with {gigabytes(machine.gpu_bytes)} free" if too_many else None
    if machine.gpus < ranks:
        return f"scale full needs {count(ranks, 'GPU')}, and this machine has {machine.gpus}"
    if any(variant.nodes > 1 and variant.meaning.ranks > 1 for variant in variants):
        return "scale full needs several nodes, and the local launcher has one"
    return None


def largest_scale(variants: list[Variant], needs_values: bool, machine: Machine) -> tuple[Scale, str]:
    """The largest scale that the machine offers, and why it offers no larger."""
    reason = f"this machine has {count(machine.gpus, 'GPU')}"
    scales: tuple[Scale, ...] = ("full", "one-gpu")
    for scale in scales:
        obstacle = unavailable(scale, variants, needs_values, machine)
        if obstacle is None:
            return scale, reason
        reason = obstacle
    return "cpu", reason
