"""Resolves and reads locks, which list every package of a stack by version and hash.

A lock has no download addresses, so it works with any index. Its header records what it was resolved from. The header
and the digests name cached environments and are stored in bundles, so their text must never change.
"""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement

from repro.protocol.io import write_text
from repro.stack.pin_sources import files_chosen_by_uv, release_date
from repro.stack.spec import Stack, StackSpec, override, package_name
from repro.stack.uv import Progress, UvFailed, uv_compile
from repro.utils.cache import held_part, used
from repro.utils.errors import BadInput

_WORKER_NEEDS = ["numpy", "setuptools"]
"""The worker writes records with NumPy. torch.compile and ThunderFX import setuptools, but do not always require it."""
_WHEELS_ONLY = {"files": "wheels only"}
_LINUX = {"sys_platform": "linux", "platform_system": "Linux"}


@dataclass(frozen=True)
class Lock:
    """A requirements file with hashes, as uv writes it, after a header of ours."""

    text: str

    @property
    def digest(self) -> str:
        """Return a short hash of the whole text, which names the lock's cached environment."""
        return digest(self.text)

    @property
    def install_options(self) -> list[str]:
        """Return the options of uv that the lock's stack asks for."""
        return ["--no-build"] if json.dumps(_WHEELS_ONLY)[1:-1] in self.text else []

    def versions(self, python: str | None = None) -> dict[str, str]:
        """Return the version of each package that the lock installs here, or on Linux with the given Python."""
        environment = {"python_version": python, "python_full_version": f"{python}.0", **_LINUX} if python else None
        entries = re.findall(r"^([\w.-]+)==([^\s;\\]+)(?: ; ([^\\\n]+))?", self.text, re.MULTILINE)
        return {
            name: version for name, version, marker in entries if not marker or Marker(marker).evaluate(environment)
        }

    def without(self, names: Collection[str]) -> "Lock":
        """Return the lock with the entries of these packages removed."""
        entries = re.split(r"^(?=\S)", self.text, flags=re.MULTILINE)
        return Lock("".join(entry for entry in entries if entry.partition("==")[0] not in names))

    def is_for(self, spec: StackSpec, pins: list[str]) -> bool:
        """Return whether the lock was resolved from exactly this stack and these pins."""
        expected = header(spec) + _pins_line(pins)
        return self.text.startswith(expected) and not self.text.startswith("# With", len(expected))


def moved(before: Lock, after: Lock) -> list[str]:
    """Return one line, such as `torch 2.4.0 -> 2.5.0`, for each package whose version differs between two locks."""
    old, new = before.versions(), after.versions()
    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    return [f"{name} {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names]


def committed_lock(stack: Stack) -> Lock | None:
    """Return the lock that `repro lock` wrote for a stack, or None. An outdated lock raises `BadInput`."""
    if not stack.lock_path.exists():
        return None
    text = stack.lock_path.read_text(encoding="utf-8")
    if not text.startswith(header(stack.spec)):
        raise BadInput(f"{stack.lock_path}:2: this lock was made from other pins; renew it with `repro lock`")
    return Lock(text)


def write_lock(stack: Stack, progress: Progress, like: Lock | None = None) -> Lock:
    """Resolve a stack and write its lock file. The versions of `like`, or else of the old lock, stay where they fit."""
    previous = stack.lock_path.read_text(encoding="utf-8") if stack.lock_path.exists() else ""
    lock = _resolve_spec(stack.spec, progress, like.text if like else previous)
    write_text(stack.lock_path, lock.text)
    return lock


def base_lock(stack: Stack, progress: Progress) -> Lock:
    """Return the stack's committed lock, or else one that is resolved on first use and kept in the cache."""
    if lock := committed_lock(stack):
        return lock
    path = _cache_path(header(stack.spec))
    if not path.exists():
        write_text(path, _resolve_spec(stack.spec, progress).text)
    return Lock(path.read_text(encoding="utf-8"))


def pinned_lock(spec: StackSpec, base: Lock, pins: list[str], progress: Progress) -> Lock:
    """Return `base` with the pins applied. A package that must move gets its newest release as of the pins' date."""
    if not pins:
        return base
    path = _cache_path(base.text, *sorted(pins))
    if not path.exists():
        progress(f"Resolving {', '.join(pins)}")
        as_of = max(spec.as_of, *(_pin_date(pin, spec, progress) for pin in pins))
        try:
            text = _compile(spec.packages, pins, spec, as_of, base.text, progress)
        except UvFailed:  # The pins conflict with the stack's own versions, so those may move too.
            text = _compile(list(map(_without_version, spec.packages)), pins, spec, as_of, base.text, progress)
        write_text(path, header(spec) + _pins_line(pins) + text)
    return Lock(path.read_text(encoding="utf-8"))


def _resolve_spec(spec: StackSpec, progress: Progress, previous: str = "") -> Lock:
    progress(f"Resolving {', '.join(spec.packages)} as of {spec.as_of}")
    return Lock(header(spec) + _compile(spec.packages, [], spec, spec.as_of, previous, progress))


def _compile(packages: list[str], pins: list[str], spec: StackSpec, as_of: date, keep: str, progress: Progress) -> str:
    """Resolve `packages`, overridden by `pins`, as of a day. The versions in the lock `keep` stay where they fit."""
    packages = override(packages, pins)
    options = ["--generate-hashes", "--no-annotate", f"--exclude-newer={as_of}T23:59:59Z"]
    # A release can gain files after its date, such as rebuilt wheels. The cutoff must not hide those of a pin.
    options += [f"--exclude-newer-package={package_name(pin)}=2999-01-01T00:00:00Z" for pin in pins]
    if spec.wheels_only:
        options.append("--no-build")
    doing, requirements = f"resolve {', '.join(packages)} as of {as_of}", override(_WORKER_NEEDS, packages)
    return uv_compile(requirements, spec.oldest_python, "requirements.txt", keep, options, doing, progress)


def _pin_date(pin: str, spec: StackSpec, progress: Progress) -> date:
    """Return a pin's release date, or today if it has none."""
    files = files_chosen_by_uv(pin, spec.oldest_python, progress, spec.wheels_only)
    return release_date(time for _, time in files) or date.today()


def _without_version(requirement: str) -> str:
    extras = Requirement(requirement).extras
    return package_name(requirement) + (f"[{','.join(sorted(extras))}]" if extras else "")


def header(spec: StackSpec) -> str:
    """Return the first lines of a stack's lock, which state what it was resolved from."""
    inputs = {"as_of": str(spec.as_of), "python": spec.python, "packages": sorted(spec.packages)}
    if spec.wheels_only:
        inputs |= _WHEELS_ONLY
    return f"# Written by `repro lock`. Do not edit.\n# From: {json.dumps(inputs)}\n"


def _pins_line(pins: list[str]) -> str:
    return f"# With: {', '.join(sorted(pins))}\n" if pins else ""


def digest(*parts: str) -> str:
    """Return a hash of the texts that is short enough for a file name."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _cache_path(*inputs: str) -> Path:
    return used(held_part("locks") / f"{digest(*inputs)}.txt")
