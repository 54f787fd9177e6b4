"""`repro doctor`: what this machine offers, and what is missing for the rest."""

import importlib.util
from dataclasses import dataclass

from repro.launch.launchers import docker_hosts, slurm
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.protocol.virtual_gpu import GPUS
from repro.registry.scales import CPU_SCALE, FULL_SCALE, ONE_GPU_SCALE, VIRTUAL_GPU_SCALE
from repro.run.scale import missing_for_virtual_gpu, node_of
from repro.stack.interpreter import installed_versions, this_image
from repro.stack.spec import shipped_stack
from repro.stack.venv import missing_python
from repro.utils import paths
from repro.utils.errors import CannotRun
from repro.utils.text import count, gigabytes, listing

_FULL_GPUS = 8


@dataclass(frozen=True)
class Availability:
    available: bool
    detail: str


def examine(site: Site, machine: Machine) -> dict[str, dict[str, Availability]]:
    """Of other machines, only those that the site lists are asked."""
    no_hosts = "list a Docker engine for each node under `hosts` in a site file, and pass it with --site"
    no_pyxis = slurm.unavailable(Site(runtime="pyxis", launcher="slurm"))
    return {
        "scales": _scales(node_of(site, machine), site),
        "runtimes": {
            "venv": _venv(),
            "current": _current(),
            "docker": _docker(site),
            "pyxis": _offer(no_pyxis, "srun knows --container-image"),
        },
        "launchers": {
            "local": Availability(True, "ranks, or containers as nodes, on this machine"),
            "hosts": _offer(docker_hosts.unavailable(site) if site.hosts else no_hosts, "every engine answers"),
            "slurm": _offer(slurm.unavailable(Site(launcher="slurm")), "the controller answers"),
        },
    }


def _offer(missing: str | None, detail: str) -> Availability:
    return Availability(missing is None, missing or detail)


def _scales(node: Machine, site: Site) -> dict[str, Availability]:
    here = site.launcher == "local"
    no_gpu = "needs an NVIDIA GPU with bfloat16, and nvidia-smi lists none" if here else "the site's nodes have no GPU"
    gpus = count(node.gpus, "GPU") + " a node, by the site's word" * (not here)
    few = f"needs a GPU for each rank: {_FULL_GPUS} for most reports, and there are {node.gpus}"
    return {
        CPU_SCALE.name: Availability(
            True, f"{gigabytes(node.memory_bytes)} of memory" if here else "on the site's nodes"
        ),
        VIRTUAL_GPU_SCALE.name: _virtual_gpu(site),
        ONE_GPU_SCALE.name: _offer(None if node.gpus else no_gpu, f"{gigabytes(node.gpu_bytes)} free"),
        FULL_SCALE.name: _offer(no_gpu if not node.gpus else few if here and node.gpus < _FULL_GPUS else None, gpus),
    }


def _virtual_gpu(site: Site) -> Availability:
    details = [f"stands in for {listing(GPUS)}"]
    if site.runtime == "venv" and not this_image():
        for name in paths.shipped(paths.STACKS):
            if python := missing_python(shipped_stack(name).for_gpus().spec.python):
                details.append(f"Unless uv can download it, stack {name} lacks {python}")
    return _offer(missing_for_virtual_gpu(site), ". ".join(details))


def _venv() -> Availability:
    if image := this_image():
        return Availability(True, f"the stacks of this image, {image.tag}")
    missing = None if importlib.util.find_spec("uv") else "needs the Python package uv"
    return _offer(missing, "installs each stack from the package index, about 5 GB for each torch")


def _current() -> Availability:
    versions = installed_versions()
    absent = [name for name in ("torch", "litgpt") if name not in versions]
    present = ", ".join(
        f"{name} {versions[name]}" for name in ("torch", "lightning-thunder", "litgpt") if name in versions
    )
    return _offer(f"this interpreter has no {' or '.join(absent)}" if absent else None, present)


def _docker(site: Site) -> Availability:
    if missing := docker_hosts.unavailable(site):
        return Availability(False, missing)
    lines = []
    for engine in docker_hosts.engines_of(site):
        try:
            with engine.asked_to("ask for the engine's version") as api:
                about = api.info()
        except CannotRun as error:
            return Availability(False, str(error))
        gpus = "nvidia" in about.get("Runtimes", {})
        runtime = "with NVIDIA's runtime" if gpus else "which lists no NVIDIA runtime: GPUs need the Container Toolkit"
        lines.append(f"Docker {about['ServerVersion']} at {engine.address}, {runtime}")
    return Availability(True, "; ".join(lines))
