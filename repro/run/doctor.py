"""`repro doctor`: what this machine offers, and what is missing for the rest."""

import importlib.util
from dataclasses import dataclass

from repro.base import paths
from repro.base.errors import CannotRun
from repro.base.text import count, gigabytes, listing
from repro.case.scales import CPU_SCALE, FULL_SCALE, ONE_GPU_SCALE, VIRTUAL_GPU_SCALE
from repro.contract.gpus import GPUS
from repro.launch import containers, slurm
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.run.scale import missing_for_virtual_gpu, node_of
from repro.stack.current import installed_versions
from repro.stack.installed import this_image
from repro.stack.spec import shipped_stack
from repro.stack.venv import missing_python

_FULL_GPUS = 8


@dataclass(frozen=True)
class Offer:
    available: bool
    detail: str


def examine(site: Site, machine: Machine) -> dict[str, dict[str, Offer]]:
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
            "local": Offer(True, "ranks, or containers as nodes, on this machine"),
            "hosts": _offer(containers.unavailable(site) if site.hosts else no_hosts, "every engine answers"),
            "slurm": _offer(slurm.unavailable(Site(launcher="slurm")), "the controller answers"),
        },
    }


def _offer(missing: str | None, detail: str) -> Offer:
    return Offer(missing is None, missing or detail)


def _scales(node: Machine, site: Site) -> dict[str, Offer]:
    here = site.launcher == "local"
    no_gpu = "needs an NVIDIA GPU with bfloat16, and nvidia-smi lists none" if here else "the site's nodes have no GPU"
    gpus = count(node.gpus, "GPU") + " a node, by the site's word" * (not here)
    few = f"needs a GPU for each rank: {_FULL_GPUS} for most reports, and there are {node.gpus}"
    return {
        CPU_SCALE.name: Offer(True, f"{gigabytes(node.memory_bytes)} of memory" if here else "on the site's nodes"),
        VIRTUAL_GPU_SCALE.name: _virtual_gpu(site),
        ONE_GPU_SCALE.name: _offer(None if node.gpus else no_gpu, f"{gigabytes(node.gpu_bytes)} free"),
        FULL_SCALE.name: _offer(no_gpu if not node.gpus else few if here and node.gpus < _FULL_GPUS else None, gpus),
    }


def _virtual_gpu(site: Site) -> Offer:
    details = [f"stands in for {listing(GPUS)}"]
    if site.runtime == "venv" and not this_image():
        for name in paths.shipped(paths.STACKS):
            if python := missing_python(shipped_stack(name).for_gpus().spec.python):
                details.append(f"Unless uv can download it, stack {name} lacks {python}")
    return _offer(missing_for_virtual_gpu(site), ". ".join(details))


def _venv() -> Offer:
    if image := this_image():
        return Offer(True, f"the stacks of this image, {image.tag}")
    missing = None if importlib.util.find_spec("uv") else "needs the Python package uv"
    return _offer(missing, "installs each stack from the package index, about 5 GB for each torch")


def _current() -> Offer:
    versions = installed_versions()
    absent = [name for name in ("torch", "litgpt") if name not in versions]
    present = ", ".join(
        f"{name} {versions[name]}" for name in ("torch", "lightning-thunder", "litgpt") if name in versions
    )
    return _offer(f"this interpreter has no {' or '.join(absent)}" if absent else None, present)


def _docker(site: Site) -> Offer:
    if missing := containers.unavailable(site):
        return Offer(False, missing)
    lines = []
    for engine in containers.engines_of(site):
        try:
            with engine.asked_to("ask for the engine's version") as api:
                about = api.info()
        except CannotRun as error:
            return Offer(False, str(error))
        gpus = "nvidia" in about.get("Runtimes", {})
        runtime = "with NVIDIA's runtime" if gpus else "which lists no NVIDIA runtime: GPUs need the Container Toolkit"
        lines.append(f"Docker {about['ServerVersion']} at {engine.address}, {runtime}")
    return Offer(True, "; ".join(lines))
