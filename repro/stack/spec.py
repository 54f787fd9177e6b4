"""The schema of a stack as people write it (pins, a date and a Python range), and helpers for requirements."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, Field

from repro.utils import paths
from repro.utils.schema import Schema, parse
from repro.utils.text import suggest
from repro.utils.yaml_file import read_yaml_file

_PYTHONS = [f"3.{minor}" for minor in range(10, 30)]


def package_name(requirement: str) -> str:
    """Return the normalised name of the package that a requirement is for."""
    return canonicalize_name(Requirement(requirement).name)


def pinned_version(requirement: str) -> str | None:
    """Return the version of a requirement like `name==version`, or None if it allows several versions."""
    match list(Requirement(requirement).specifier):
        case [only] if only.operator == "==" and "*" not in only.version:
            return only.version
    return None


def pinned_versions(requirements: list[str]) -> dict[str, str]:
    """Return the versions of those requirements that allow only one, by package name."""
    return {package_name(text): version for text in requirements if (version := pinned_version(text))}


def check_requirement(text: str) -> str:
    """Return a requirement in its normal form. Raise ValueError if it is malformed or names a URL."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement; write it like torch==2.4.0") from None
    if requirement.url:
        raise ValueError(f"{text!r} has an address; packages come from the package index, by version")
    return str(requirement)


def check_pin(text: str) -> str:
    """Return a pin in its normal form. Raise ValueError unless it names exactly one version."""
    pin = check_requirement(text)
    if pinned_version(pin) is None:
        raise ValueError(f"{text!r} does not name one version; write PACKAGE==VERSION")
    return pin


def check_no_repeats(requirements: list[str]) -> list[str]:
    """Return the requirements unchanged. Raise ValueError if two of them are for the same package."""
    names = list(map(package_name, requirements))
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is named twice")
    return requirements


Pins = Annotated[list[Annotated[str, AfterValidator(check_pin)]], AfterValidator(check_no_repeats)]


def override(requirements: list[str], pins: list[str]) -> list[str]:
    """Return the requirements with the pins added. A pin replaces the requirement for the same package."""
    return list({package_name(requirement): requirement for requirement in [*requirements, *pins]}.values())


def _check_python(text: str) -> str:
    """Return a valid range of Python versions, in which a bare `3.10` becomes `==3.10.*`."""
    text = f"=={text}.*" if text in _PYTHONS else text
    try:
        allowed = SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(f"{text!r} is not a range; write it like '>=3.10,<3.13'") from None
    if not list(allowed.filter(_PYTHONS)):
        raise ValueError(f"{text!r} admits no whole Python release from 3.10 on")
    return text


def oldest_python(python_range: str) -> str:
    """Return the oldest Python release in a range, such as 3.10."""
    return next(iter(SpecifierSet(python_range).filter(_PYTHONS)))


PythonRange = Annotated[str, AfterValidator(_check_python)]
Packages = Annotated[
    list[Annotated[str, AfterValidator(check_requirement)]], Field(min_length=1), AfterValidator(check_no_repeats)
]


class GpuGroup(Schema):
    """The packages that a stack installs only for runs on a GPU, real or virtual."""

    packages: Packages
    python: PythonRange | None = None
    """The Python versions for GPU runs, if these packages support fewer than the rest of the stack does."""


class StackSpec(Schema):
    """A set of packages: some pinned, and the others as they were on one day."""

    as_of: date
    """Packages that are not pinned get the newest release of this day."""
    packages: Packages
    """Requirements such as torch==2.4.0."""
    python: PythonRange = ">=3.10,<3.13"
    """The Python versions that the packages support."""
    gpu: GpuGroup | None = None
    base: str | None = None
    """The NGC PyTorch image nearest to this stack, as NAME:TAG or NAME:TAG@sha256:DIGEST."""
    stands_in_for: str | None = None
    """What the reporter really used, where this stack only approximates it."""
    wheels_only: bool = False
    """Whether to refuse source distributions, whose code would run outside any sandbox while they are built."""

    @property
    def oldest_python(self) -> str:
        """Return the oldest Python release that the stack supports."""
        return oldest_python(self.python)


@dataclass(frozen=True)
class Stack:
    """A stack together with the place of its lock. One that a case spells out is named `inline`."""

    name: str
    spec: StackSpec
    lock_path: Path
    """Where `repro lock` keeps the lock. An inline stack need not have one."""

    @property
    def catalogue_path(self) -> Path:
        """Return the file in which `repro lock` saves the sizes of LitGPT's models."""
        return self.lock_path.with_suffix(".models.json")

    def for_gpus(self) -> "Stack":
        """Return the stack with its GPU group merged in, which has a lock of its own."""
        group = self.spec.gpu
        if group is None:
            return self
        packages, python = override(self.spec.packages, group.packages), group.python or self.spec.python
        spec = self.spec.model_copy(update={"packages": packages, "python": python, "gpu": None})
        return Stack(self.name, spec, self.lock_path.with_suffix(".gpu.txt"))


def shipped_stack(name: str) -> Stack:
    """Load a stack from docker/stacks by name. Raise ValueError, with a suggestion, if there is none."""
    names = paths.shipped(paths.STACKS)
    if name not in names:
        raise ValueError(f"unknown stack '{name}'; {suggest(name, names)}")
    spec = parse(StackSpec, read_yaml_file(paths.STACKS / f"{name}.yaml"))
    return Stack(name, spec, paths.LOCKS / f"{name}.txt")
