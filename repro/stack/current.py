"""What the running interpreter holds, for `runtime: current`."""

from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repro.stack.spec import package_name, pinned_version


def installed_versions() -> dict[str, str]:
    """Of two copies of a package, the one that would be imported."""
    found = reversed(list(distributions()))
    return {canonicalize_name(each.metadata["Name"] or ""): each.version for each in found}


def differences(requirements: list[str], versions: dict[str, str]) -> list[str]:
    """One line for each requirement that `versions` does not meet."""
    lines = []
    for each in requirements:
        name, allowed = package_name(each), Requirement(each).specifier
        if name not in versions or not allowed.contains(versions[name], prereleases=True):
            wanted = pinned_version(each) or str(allowed) or "any version"
            lines.append(f"{name} is {versions.get(name, 'absent')}, not {wanted}")
    return lines
