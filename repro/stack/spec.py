"""A stack as people write it: pins, a date and a Python range."""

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
    return canonicalize_name(Requirement(requirement).name)


def pinned_version(requirement: str) -> str | None:
    """The version of `name==version`; None for any looser requirement."""
    match list(Requirement(requirement).specifier):
        case [only] if only.operator == "==" and "*" not in only.version:
            return only.version
    return None


def pinned_versions(requirements: list[str]) -> dict[str, str]:
    return {package_name(each): version for each in requirements if (version := pinned_version(each))}


def check_requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement; write it like torch==2.4.0") from None
    if requirement.url:
        raise ValueError(f"{text!r} has an address; packages come from the package index, by version")
    return str(requirement)


def check_pin(text: str) -> str:
    pin = check_requirement(text)
    if pinned_version(pin) is None:
        raise ValueError(f"{text!r} does not name one version; write PACKAGE==VERSION")
    return pin


def check_each_once(requirements: list[str]) -> list[str]:
    names = [package_name(each) for each in requirements]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is named twice")
    return requirements


Pins = Annotated[list[Annotated[str, AfterValidator(check_pin)]], AfterValidator(check_each_once)]


def override(requirements: list[str], pins: list[str]) -> list[str]:
    """`requirements`, with each pin in the place of the requirement for the same package."""
    return list({package_name(each): each for each in [*requirements, *pins]}.values())


def _check_python(text: str) -> str:
    text = f"=={text}.*" if text in _PYTHONS else text
    try:
        allowed = SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(f"{text!r} is not a range; write it like '>=3.10,<3.13'") from None
    if not list(allowed.filter(_PYTHONS)):
        raise ValueError(f"{text!r} admits no whole Python release from 3.10 on")
    return text


def oldest_python(python_range: str) -> str:
    return next(iter(SpecifierSet(python_range).filter(_PYTHONS)))


PythonRange = Annotated[str, AfterValidator(_check_python)]
Packages = Annotated[
    list[Annotated[str, AfterValidator(check_requirement)]], Field(min_length=1), AfterValidator(check_each_once)
]


class GpuGroup(Schema):
    """What a stack gains on a GPU."""

    packages: Packages
    python: PythonRange | None = None
    """Where these packages are built for fewer Pythons than the rest."""


class StackSpec(Schema):
    """A pinned software set."""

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

    @property
    def oldest_python(self) -> str:
        return oldest_python(self.python)


@dataclass(frozen=True)
class Stack:
    name: str
    spec: StackSpec
    lock_path: Path
    """Where `repro lock` keeps the lock. An inline stack need not have one."""

    @property
    def catalogue_path(self) -> Path:
        return self.lock_path.with_suffix(".models.json")

    def for_gpus(self) -> "Stack":
        """The stack with its GPU group, which has a lock of its own."""
        group = self.spec.gpu
        if group is None:
            return self
        update: dict[str, object] = {
            "packages": override(self.spec.packages, group.packages),
            "python": group.python or self.spec.python,
        }
        return Stack(
            self.name, self.spec.model_copy(update=update | {"gpu": None}), self.lock_path.with_suffix(".gpu.txt")
        )


def shipped_stack(name: str) -> Stack:
    names = paths.shipped(paths.STACKS)
    if name not in names:
        raise ValueError(f"unknown stack '{name}'; {suggest(name, names)}")
    spec = parse(StackSpec, read_yaml_file(paths.STACKS / f"{name}.yaml"))
    return Stack(name, spec, paths.LOCKS / f"{name}.txt")
