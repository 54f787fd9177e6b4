"""A stack with a run's pins applied, and what is known about its packages at each stage of the run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from repro.case.variant import Variant
from repro.launch.base import InImage
from repro.launch.site import Site
from repro.results.run_spec import StackMatch
from repro.stack.interpreter import (
    InstalledStack,
    Interpreter,
    differences,
    installed_stack,
    installed_versions,
    stack_key,
    this_image,
)
from repro.stack.lock import Lock, base_lock, committed_lock, moved, pinned_lock
from repro.stack.spec import Stack, override, package_name, pinned_versions
from repro.stack.uv import Progress
from repro.stack.venv import ensure_venv
from repro.utils.errors import CannotRun
from repro.utils.text import count

_SHOWN_PACKAGES = ("torch", "lightning-thunder", "litgpt", "transformers")
_LISTED_CHANGES = 5
_FIRST_THUNDERFX = Version("0.2.0.dev20240818")
_FIRST_CPU_FSDP2 = Version("2.6.0.dev0")
"""Earlier releases of torch are known to refuse FSDP2 on the CPU. For later ones, the worker finds out by trying."""


@dataclass(frozen=True)
class ResolvedStack:
    """The packages that a variant runs on.

    Three steps each return a copy that knows more. `known_offline` reads only local files, `resolved` may ask the
    package index, and `installed_in_venv` downloads. For containers, `repro.run.images` takes the last step.
    """

    stack: Stack
    pins: list[str]
    site: Site
    pinned_torch: bool = False
    """torch is under test, so a base image's own torch must not replace it."""
    uses_base_image_as_is: bool = False
    """The packages are whatever the site's base image has, as `--inside` asks."""
    versions: dict[str, str] = field(default_factory=dict)
    """The version of every package if `is_complete`, and until then those of the pinned packages."""
    is_complete: bool = False
    lock: Lock | None = None
    changes: list[str] | None = None
    """How the packages differ from the stack's: what the pins moved, or what an existing environment has instead."""
    interpreter: Interpreter | None = None
    """Where the ranks run outside containers, once that is installed."""
    image: InImage | None = None
    """Where the ranks run in containers, once that is built."""
    installed: InstalledStack | None = None
    """What an image really holds, once someone has looked inside it."""

    def is_same(self, other: "ResolvedStack") -> bool:
        """Return whether both are the same stack with the same pins, at whatever step."""
        return (self.stack, self.pins) == (other.stack, other.pins)

    def known_offline(self, locks: Sequence[Lock] = ()) -> "ResolvedStack":
        """Fill in what local files tell. One of `locks`, such as a bundle's, is used if it has the same pins."""
        if self.uses_base_image_as_is:
            return self
        if self.site.runtime_spec.is_current_interpreter:
            versions, interpreter = installed_versions(), Interpreter(Path(sys.executable), isolated=False)
            changes = differences(self._requirements, versions)
            return replace(self, versions=versions, is_complete=True, changes=changes, interpreter=interpreter)
        committed = committed_lock(self.stack)
        if installed := installed_stack(self.key):  # We are running inside an image that has it.
            return replace(self.as_installed(installed), interpreter=installed.interpreter)
        matching = (lock for lock in locks if lock.is_for(self.stack.spec, self.pins))
        if lock := next(matching, None if self.pins else committed):
            return self._with_lock(lock, committed or lock)
        return replace(self, versions=pinned_versions(self._requirements))

    def resolved(self, progress: Progress) -> "ResolvedStack":
        """Return the stack with a lock of every package, asking the index if no lock is at hand."""
        if this_image() and not self.interpreter:
            raise CannotRun("this image was built for another stack or other pins; build one with `repro image`")
        if self.is_complete or self.uses_base_image_as_is:
            return self
        base = base_lock(self.stack, progress)
        return self._with_lock(pinned_lock(self.stack.spec, base, self.pins, progress), base)

    def installed_in_venv(self, progress: Progress) -> "ResolvedStack":
        """Return the stack with an interpreter, installing its lock into the cache if it has none yet."""
        if self.interpreter or not self.lock:
            return self
        python = ensure_venv(self.lock, self.stack.spec.python, progress)
        return replace(self, interpreter=Interpreter(python, isolated=True))

    def as_installed(self, installed: InstalledStack) -> "ResolvedStack":
        """Return the stack with the packages that were found inside an image."""
        stack = replace(self, installed=installed, versions=installed.versions, is_complete=True)
        if self.uses_base_image_as_is:
            return replace(stack, changes=differences(self._requirements, installed.versions))
        return replace(stack, lock=Lock(installed.lock), changes=installed.moved)

    @property
    def key(self) -> str:
        """The name of its folder inside an image."""
        return "as-found" if self.uses_base_image_as_is else stack_key(self.stack.spec, self.pins, self.pinned_torch)

    @property
    def match(self) -> StackMatch:
        """How closely the packages match those that the case names."""
        if self._is_preinstalled and self.changes:
            return "different"
        if self._replaced_torch and self.installed and not self.installed.own_base:
            actual, locked = Version(self.versions["torch"]), Version(self._replaced_torch)
            if actual.major != locked.major or abs(actual.minor - locked.minor) > 1:
                return "different"
        is_stand_in = self.stack.spec.stands_in_for or self._replaced_torch or self._may_replace_torch
        return "approximate" if is_stand_in else "exact"

    def describe(self) -> str:
        """Return one line for a report: the main versions, and how they differ from what the case names."""
        versions = ", ".join(f"{name} {self.versions[name]}" for name in _SHOWN_PACKAGES if name in self.versions)
        text = f"{self._environment_name if self._is_preinstalled else self.stack.name} ({versions})"
        if self._is_preinstalled and self.changes:
            return f"{text}, different from stack {self.stack.name}: {'; '.join(self.changes)}"
        reasons = [f"it stands in for {self.stack.spec.stands_in_for}"] if self.stack.spec.stands_in_for else []
        if self._replaced_torch:
            reasons.append(f"torch is the base image's own, not the lock's {self._replaced_torch}")
        elif self._may_replace_torch:
            reasons.append("if the base image has its own torch, that one is used")
        text += f", {self.match}: {'; '.join(reasons)}" if reasons else ""
        return f"{text}; pins moved {self._summary_of_changes(self.changes)}" if self.changes else text

    def _summary_of_changes(self, changes: list[str]) -> str:
        """Return a few changes in full. Of many, name the pinned and the main packages, and count the others."""
        main = {*_SHOWN_PACKAGES, *map(package_name, self.pins)}
        listed = [change for change in changes if len(changes) <= _LISTED_CHANGES or change.split()[0] in main]
        others = len(changes) - len(listed)
        return ", ".join(listed + ([count(others, "other package")] if others else []))

    def why_unsupported(self, variant: Variant, on_cpu: bool) -> str | None:
        """Return why the versions alone rule the variant out, so that nothing is installed in vain."""
        if self.site.runtime_spec.is_current_interpreter and (unmet := differences(self.pins, self.versions)):
            return f"runtime current cannot apply pins: {'; '.join(unmet)}"
        if not self.is_complete:  # The pins may yet move other packages.
            return None
        flags = variant.resolved_flags
        owner = self._environment_name if self._is_preinstalled else f"stack {self.stack.name}"
        needed = ["torch", *variant.family.packages, *(["lightning-thunder"] if flags.compiler.executors else [])]
        if missing := [name for name in needed if name not in self.versions]:
            return f"{owner} has no {missing[0]}"
        torch, thunder = self.versions["torch"], self.versions.get("lightning-thunder", "0")
        lacks_cpu_fsdp2 = not self._may_replace_torch and Version(torch) < _FIRST_CPU_FSDP2
        if flags.sharding.kind == "fsdp2" and on_cpu and lacks_cpu_fsdp2:
            return f"FSDP2 does not run on the CPU in torch {torch}, which {owner} has"
        is_dated = Version(thunder).dev != 0  # A build from source has no date, so only the worker can tell.
        if flags.compiler.kind == "thunder_fx" and is_dated and Version(thunder) < _FIRST_THUNDERFX:
            return f"ThunderFX is not in Thunder {thunder}, which {owner} has"
        return None

    def _with_lock(self, lock: Lock, base: Lock) -> "ResolvedStack":
        return replace(self, lock=lock, versions=lock.versions(), is_complete=True, changes=moved(base, lock))

    @property
    def _requirements(self) -> list[str]:
        return override(self.stack.spec.packages, self.pins)

    @property
    def _is_preinstalled(self) -> bool:
        """Whether the packages are those of an environment that exists already, and none is installed by us."""
        return self.uses_base_image_as_is or self.site.runtime_spec.is_current_interpreter

    @property
    def _environment_name(self) -> str:
        return str(self.site.base_image) if self.uses_base_image_as_is else "this interpreter"

    @property
    def _may_replace_torch(self) -> bool:
        """Whether a base image that nobody has looked into yet might bring a torch of its own."""
        return self.site.in_containers and self.installed is None and not self.pinned_torch

    @property
    def _replaced_torch(self) -> str | None:
        """The version of torch in the lock, if the base image's own torch is used in its place."""
        return self.lock.versions().get("torch") if self.lock and self.installed and self.installed.kept else None
