"""Finds the code of a site's launcher through its row in the registry."""

from repro.launch.base import Launcher
from repro.launch.site import Site
from repro.registry import load


def launcher_of(site: Site) -> Launcher:
    """Import and return the launcher that starts the ranks on a site."""
    spec = site.launcher_spec
    launcher: Launcher = load(spec.container_code if spec.container_code and site.in_containers else spec.code)
    return launcher
