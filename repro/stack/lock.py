"""Locks: every package of a stack by version and hash, with no download address."""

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
from repro.stack.spec import Stack, StackSpec, override, package_name
from repro.stack.uv import Progress, UvFailed, uv_compile
from repro.utils.cache import held_part, used
from repro.utils.errors import BadInput

_WORKER_NEEDS = ["numpy", "setuptools"]
"""NumPy holds the records. torch.compile and ThunderFX import setuptools without always requiring it."""
_LINUX = {"sys_platform": "linux", "platform_system": "Linux"}


@dataclass(frozen=True)
class Lock:
    text: str

    @property
    def digest(self) -> str:
        return digest(self.text)

    def versions(self, python: str | None = None) -> dict[str, str]:
        """The version of each package that the lock installs on a machine like this one, or on Linux with `python`."""
        there = {"python_version": python, "python_full_version": f"{python}.0", **_LINUX} if python else None
        entries = re.findall(r"^([\w.-]+)==([^\s;\\]+)(?: ; ([^\\\n]+))?", self.text, re.MULTILINE)
        return {name: version for name, version, marker in entries if not marker or Marker(marker).evaluate(there)}

    def without(self, names: Collection[str]) -> "Lock":
        entries = re.split(r"^(?=\S)", self.text, flags=re.MULTILINE)
        return Lock("".join(each for each in entries if each.partition("==")[0] not in names))

    def is_for(self, spec: StackSpec, pins: list[str]) -> bool:
        lead = header(spec) + _with(pins)
        return self.text.startswith(lead) and not self.text.startswith("# With", len(lead))


def moved(before: Lock, after: Lock) -> list[str]:
    old, new = before.versions(), after.versions()
    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    return [f"{name} {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names]


def committed_lock(stack: Stack) -> Lock | None:
    if not stack.lock_path.exists():
        return None
    text = stack.lock_path.read_text(encoding="utf-8")
    if not text.startswith(header(stack.spec)):
        raise BadInput(f"{stack.lock_path}:2: this lock was made from other pins; renew it with `repro lock`")
    return Lock(text)


def write_lock(stack: Stack, progress: Progress, like: Lock | None = None) -> Lock:
    """Resolve the stack and commit its lock. The versions of `like`, or of the old lock, stay where they fit."""
    previous = stack.lock_path.read_text(encoding="utf-8") if stack.lock_path.exists() else ""
    lock = _resolve_spec(stack.spec, progress, like.text if like else previous)
    write_text(stack.lock_path, lock.text)
    return lock


def base_lock(stack: Stack, progress: Progress) -> Lock:
    """The committed lock, or else one resolved on first use and kept in the cache."""
    lock = committed_lock(stack)
    if lock is None:
        path = _cache_path(header(stack.spec))
        if not path.exists():
            write_text(path, _resolve_spec(stack.spec, progress).text)
        lock = Lock(path.read_text(encoding="utf-8"))
    return lock


def pinned_lock(spec: StackSpec, base: Lock, pins: list[str], progress: Progress) -> Lock:
    """`base` with `pins` applied. Whatever they force to move gets the newest release of the pins' own day."""
    if not pins:
        return base
    path = _cache_path(base.text, *sorted(pins))
    if not path.exists():
        progress(f"Resolving {', '.join(pins)}")
        as_of = max(spec.as_of, *(_release_date(pin, spec, progress) for pin in pins))
        try:
            text = _compile(override(spec.packages, pins), spec, as_of, base.text, progress)
        except UvFailed:  # The pins conflict with the stack's own: let those move too.
            loosened = [_without_version(each) for each in spec.packages]
            text = _compile(override(loosened, pins), spec, as_of, base.text, progress)
        write_text(path, header(spec) + _with(pins) + text)
    return Lock(path.read_text(encoding="utf-8"))


def _resolve_spec(spec: StackSpec, progress: Progress, previous: str = "") -> Lock:
    progress(f"Resolving {', '.join(spec.packages)} as of {spec.as_of}")
    return Lock(header(spec) + _compile(spec.packages, spec, spec.as_of, previous, progress))


def _compile(packages: list[str], spec: StackSpec, as_of: date, keep: str, progress: Progress) -> str:
    options = ["--generate-hashes", "--no-annotate", f"--exclude-newer={as_of}T23:59:59Z"]
    doing = f"resolve {', '.join(packages)} as of {as_of}"
    return uv_compile(
        override(_WORKER_NEEDS, packages), spec.oldest_python, "requirements.txt", keep, options, doing, progress
    )


def _release_date(pin: str, spec: StackSpec, progress: Progress) -> date:
    text = uv_compile([pin], spec.oldest_python, "pylock.toml", "", ["--no-deps"], f"find {pin}", progress)
    days = re.findall(r"upload-time = (\d{4}-\d\d-\d\d)", text)
    return date.fromisoformat(max(days)) if days else date.today()


def _without_version(requirement: str) -> str:
    extras = Requirement(requirement).extras
    return package_name(requirement) + (f"[{','.join(sorted(extras))}]" if extras else "")


def header(spec: StackSpec) -> str:
    inputs = {"as_of": str(spec.as_of), "python": spec.python, "packages": sorted(spec.packages)}
    return f"# Written by `repro lock`. Do not edit.\n# From: {json.dumps(inputs)}\n"


def _with(pins: list[str]) -> str:
    return f"# With: {', '.join(sorted(pins))}\n" if pins else ""


def digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _cache_path(*inputs: str) -> Path:
    return used(held_part("locks") / f"{digest(*inputs)}.txt")
