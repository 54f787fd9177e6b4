"""The launchers, by the name that a site file gives them."""

from repro.launch.base import Launcher
from repro.launch.launchers import docker_hosts, local, slurm
from repro.launch.site import LauncherName, Site

LAUNCHERS: dict[LauncherName, Launcher] = {
    "local": local.LAUNCHER,
    "hosts": docker_hosts.LAUNCHER,
    "slurm": slurm.LAUNCHER,
}


def launcher_of(site: Site) -> Launcher:
    """Local containers are `hosts` with one engine for all."""
    return LAUNCHERS["hosts" if (site.launcher, site.runtime) == ("local", "docker") else site.launcher]
