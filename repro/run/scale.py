"""Which scale a run gets."""

from dataclasses import replace

from repro.base.text import count, gigabytes
from repro.case.invariants import Scale
from repro.case.variant import Variant
from repro.contract.records import CONTEXT_BYTES
from repro.launch.machine import Machine
from repro.launch.site import Site

_BYTES_PER_CPU_RANK = 100e6
"""Below what a forked rank needs, so that only hopeless runs are refused."""
_REMOTE_GPUS, _REMOTE_GPU_BYTES = 8, 80 * 10**9
"""What a node elsewhere is taken to have, unless the site says."""
_LOCAL = Site()


def node_of(site: Site, machine: Machine) -> Machine:
    """What one of the site's machines offers. `machine` is this one."""
    if site.launcher != "local":
        machine = Machine(_REMOTE_GPUS, machine.memory_bytes, _REMOTE_GPU_BYTES)
    if site.gpus_per_node is not None and site.gpus_per_node != machine.gpus:
        gpus = site.gpus_per_node
        ids = machine.gpu_ids if gpus < machine.gpus or site.launcher != "local" else tuple(map(str, range(gpus)))
        machine = Machine(gpus, machine.memory_bytes, machine.gpu_bytes or _REMOTE_GPU_BYTES, ids[:gpus])
    return replace(machine, gpu_bytes=int(site.gpu_memory or machine.gpu_bytes))


def unavailable(
    scale: Scale, variants: list[Variant], needs_values: bool, machine: Machine, site: Site = _LOCAL
) -> str | None:
    """Why the site, each of whose machines is like `machine`, cannot run the variants at that scale."""
    ranks, here = max(variant.meaning.ranks for variant in variants), site.launcher == "local"
    nodes = max(variant.nodes if variant.meaning.ranks > 1 else 1 for variant in variants)
    if scale != "one-gpu" and site.launcher == "hosts" and nodes > len(site.hosts):
        return f"the case has {nodes} nodes, and the site lists {count(len(site.hosts), 'host')}"
    if scale == "cpu":
        too_many = here and ranks * _BYTES_PER_CPU_RANK > machine.memory_bytes
        return f"{ranks} ranks do not fit in {gigabytes(machine.memory_bytes)} of memory" if too_many else None
    if not machine.gpus:
        return f"{_whose(site)} has no usable GPU"
    if scale == "one-gpu" and any(each.source.kind == "script" and each.meaning.ranks > 1 for each in variants):
        return "a script picks its own devices, so its ranks cannot share one GPU"
    if scale == "one-gpu":
        too_many = needs_values and (ranks + 1) * CONTEXT_BYTES > machine.gpu_bytes
        return f"{ranks} ranks cannot share a GPU with {gigabytes(machine.gpu_bytes)} free" if too_many else None
    needed = ranks if here else max(min(each.gpus_per_node, each.meaning.ranks) for each in variants)
    if machine.gpus < needed:
        return f"scale full needs {count(needed, 'GPU')}, and {_whose(site)} has {machine.gpus}"
    if nodes > 1 and not site.has_nodes:
        return "scale full needs several nodes; use `runtime: docker`, or the launcher hosts or slurm"
    return None


def largest_scale(
    variants: list[Variant], needs_values: bool, machine: Machine, site: Site = _LOCAL
) -> tuple[Scale, str]:
    """The largest scale that the site offers, and why it offers no larger."""
    reason = f"{_whose(site)} has {count(machine.gpus, 'GPU')}"
    scales: tuple[Scale, ...] = ("full", "one-gpu")
    for scale in scales:
        obstacle = unavailable(scale, variants, needs_values, machine, site)
        if obstacle is None:
            return scale, reason
        reason = obstacle
    return "cpu", reason


def _whose(site: Site) -> str:
    return "this machine" if site.launcher == "local" else "a node of this site"
