"""Finds out which scales, runtimes and launchers can be used, and what the others lack, for `repro doctor`."""

import importlib.util
from dataclasses import dataclass

from repro.launch.base import launcher_of
from repro.launch.launchers import docker_hosts
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.protocol.virtual_gpu import GPUS
from repro.registry.launchers import LAUNCHERS, RUNTIMES, LauncherSpec, RuntimeSpec, launchers_taking
from repro.registry.scales import SCALES, ScaleSpec
from repro.run.scale import missing_for_virtual_gpu, node_of
from repro.stack.interpreter import installed_versions, this_image
from repro.stack.spec import shipped_stack
from repro.stack.venv import missing_python
from repro.utils import paths
from repro.utils.errors import CannotRun
from repro.utils.text import count, gigabytes, listing

_USUAL_GPUS = 8
"""The number of GPUs on which most bug reports were made."""


@dataclass(frozen=True)
class Availability:
    """Whether one scale, runtime or launcher can be used."""

    available: bool
    detail: str
    """What it offers if it can be used, and otherwise what is missing."""


def examine(site: Site, machine: Machine) -> dict[str, dict[str, Availability]]:
    """Return the availability of every scale, runtime and launcher. Only machines that the site lists are contacted."""
    node = node_of(site, machine)
    return {
        "scales": {name: _scale(scale, node, site) for name, scale in SCALES.items()},
        "runtimes": {name: _runtime(runtime, site) for name, runtime in RUNTIMES.items()},
        "launchers": {name: _launcher(launcher, site) for name, launcher in LAUNCHERS.items()},
    }


def why_no_job(site: Site) -> str | None:
    """Return why no job can be started on the site from this machine, or None if one can."""
    if site.runtime_spec.is_current_interpreter and "torch" not in installed_versions():
        return "this interpreter has no torch"
    return launcher_of(site).unavailable(site)


def _available_unless(missing: str | None, detail: str) -> Availability:
    return Availability(missing is None, missing or detail)


def _scale(scale: ScaleSpec, node: Machine, site: Site) -> Availability:
    """Return whether one of the site's machines, `node`, has the GPUs that a scale needs."""
    if scale.has_virtual_gpu:
        return _virtual_gpu(site)
    is_remote = site.launcher_spec.is_remote
    if scale.values_on_cpu:
        return Availability(True, "on the site's nodes" if is_remote else f"{gigabytes(node.memory_bytes)} of memory")
    if not node.gpus:
        no_local_gpu = "needs an NVIDIA GPU with bfloat16, and nvidia-smi lists none"
        return Availability(False, "the site's nodes have no GPU" if is_remote else no_local_gpu)
    if scale.shares_one_gpu:
        return Availability(True, gigabytes(node.gpu_bytes) + (", according to the site" if is_remote else " free"))
    if is_remote:
        return Availability(True, f"{count(node.gpus, 'GPU')} on each node, according to the site")
    too_few = f"needs a GPU for each rank: {_USUAL_GPUS} for most reports, and there are {node.gpus}"
    return _available_unless(too_few if node.gpus < _USUAL_GPUS else None, count(node.gpus, "GPU"))


def _virtual_gpu(site: Site) -> Availability:
    """Return whether a virtual GPU can be built, and name any Python release that a shipped stack would lack on it."""
    details = [f"stands in for {listing(GPUS)}"]
    if site.runtime_spec.installs_venv and not this_image():
        for name in paths.shipped(paths.STACKS):
            if python := missing_python(shipped_stack(name).for_gpus().spec.python):
                details.append(f"Unless uv can download it, stack {name} lacks {python}")
    return _available_unless(missing_for_virtual_gpu(site), ". ".join(details))


def _launcher(launcher: LauncherSpec, site: Site) -> Availability:
    if launcher.lists_hosts and not site.hosts:
        return Availability(False, "list a Docker daemon for each node under `hosts` in a site file, and use --site")
    return _available_unless(_missing_for(launcher, launcher.runtimes[0], site), launcher.when_available)


def _missing_for(launcher: LauncherSpec, runtime: RuntimeSpec, site: Site) -> str | None:
    """Return why the site could not be used if it named this launcher and this runtime, or None if it could."""
    changed = site.model_copy(update={"launcher": launcher.name, "runtime": runtime.name})
    return launcher_of(changed).unavailable(changed)


def _runtime(runtime: RuntimeSpec, site: Site) -> Availability:
    if runtime.installs_venv:
        return _venv()
    if runtime.is_current_interpreter:
        return _current_interpreter()
    if runtime.uses_docker:
        return _docker(site)
    # Any other runtime is a plugin of a scheduler, so only the launcher that takes it can look for it.
    missing = _missing_for(launchers_taking(runtime)[0], runtime, site)
    return _available_unless(missing, f"srun knows {runtime.srun_option}")


def _venv() -> Availability:
    if image := this_image():
        return Availability(True, f"uses the stacks of this image, {image.tag}")
    missing = None if importlib.util.find_spec("uv") else "needs the Python package uv"
    return _available_unless(missing, "installs each stack from the package index, about 5 GB for each torch")


def _current_interpreter() -> Availability:
    versions = installed_versions()
    if absent := [name for name in ("torch", "litgpt") if name not in versions]:
        return Availability(False, f"this interpreter has no {' or '.join(absent)}")
    present = [f"{name} {versions[name]}" for name in ("torch", "lightning-thunder", "litgpt") if name in versions]
    return Availability(True, ", ".join(present))


def _docker(site: Site) -> Availability:
    """Return the version of each of the site's Docker daemons, and whether it can give containers GPUs."""
    if missing := docker_hosts.unavailable(site):
        return Availability(False, missing)
    descriptions = []
    for daemon in docker_hosts.daemons_of(site):
        try:
            with daemon.asked_to("ask for Docker's version") as api:
                info = api.info()
        except CannotRun as error:
            return Availability(False, str(error))
        nvidia = "nvidia" in info.get("Runtimes", {})
        gpus = "with NVIDIA's runtime" if nvidia else "which lists no NVIDIA runtime: GPUs need the Container Toolkit"
        descriptions.append(f"Docker {info['ServerVersion']} at {daemon.address}, {gpus}")
    return Availability(True, "; ".join(descriptions))
