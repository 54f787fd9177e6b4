"""The software of one variant: what is known of it beforehand, and making it ready."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from repro.case.variant import Variant
from repro.launch.base import InImage
from repro.launch.site import Site
from repro.models.litgpt.catalogue import Catalogue, known_catalogue, query_catalogue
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
from repro.stack.spec import Stack, override, pinned_versions
from repro.stack.uv import Progress
from repro.stack.venv import ensure_venv
from repro.utils.errors import CannotRun

_SHOWN = ("torch", "lightning-thunder", "litgpt")
_FIRST_THUNDERFX = Version("0.2.0.dev20240819")
_FIRST_CPU_FSDP2 = Version("2.6.0.dev0")
"""Earlier releases are known to refuse. The worker probes the later ones."""


@dataclass
class ResolvedStack:
    """Each step fills in more: nothing at first needs the network, `resolve` asks the index, `install` downloads."""

    stack: Stack
    pins: list[str]
    site: Site
    versions: dict[str, str]
    complete: bool
    """`versions` lists every package, not only the pinned ones."""
    lock: Lock | None = None
    changes: list[str] | None = None
    """How it differs from the stack: what pins moved, or what the current interpreter has instead."""
    interpreter: Interpreter | None = None
    pinned_torch: bool = False
    """torch is under test, so no base image's own will do."""
    image: InImage | None = None
    installed: InstalledStack | None = None
    """What an image really holds."""
    needs_catalogue: bool = False
    """It is to train a LitGPT model."""
    as_found: bool = False
    """It is whatever the site's base image has."""

    @classmethod
    def of(
        cls, stack: Stack, pins: list[str], site: Site, pinned_torch: bool = False, locks: Sequence[Lock] = ()
    ) -> "ResolvedStack":
        """One of `locks` that was made from the same pins is used as it is."""
        wanted = override(stack.spec.packages, pins)
        if site.runtime == "current":
            versions = installed_versions()
            here = Interpreter(Path(sys.executable), isolated=False)
            return cls(stack, pins, site, versions, True, changes=differences(wanted, versions), interpreter=here)
        resolved_stack = cls(stack, pins, site, pinned_versions(wanted), False, pinned_torch=pinned_torch)
        committed = committed_lock(stack)
        given = next((each for each in locks if each.is_for(stack.spec, pins)), None if pins else committed)
        if installed := installed_stack(resolved_stack.key):
            resolved_stack.adopt(installed)
            resolved_stack.interpreter = installed.interpreter
        elif given:
            resolved_stack._take(given, committed or given)
        return resolved_stack

    @property
    def is_foreign(self) -> bool:
        """None of it is installed by us."""
        return self.as_found or self.site.runtime == "current"

    @property
    def _where(self) -> str:
        return str(self.site.base_image) if self.as_found else "this interpreter"

    @property
    def key(self) -> str:
        return "as-found" if self.as_found else stack_key(self.stack.spec, self.pins, self.pinned_torch)

    def _take(self, lock: Lock, base: Lock) -> None:
        self.lock, self.versions, self.complete, self.changes = lock, lock.versions(), True, moved(base, lock)

    def adopt(self, installed: InstalledStack) -> None:
        self.installed, self.lock, self.complete = installed, Lock(installed.lock), True
        self.versions, self.changes = installed.versions, installed.moved
        if self.as_found:
            self.lock, self.changes = None, differences(override(self.stack.spec.packages, self.pins), self.versions)

    def resolve(self, progress: Progress) -> None:
        if this_image() and not self.interpreter:
            raise CannotRun("this image was built for another stack or other pins; build one with `repro image`")
        if not self.complete and not self.as_found:
            base = base_lock(self.stack, progress)
            self._take(pinned_lock(self.stack.spec, base, self.pins, progress), base)

    def install(self, progress: Progress) -> None:
        """Outside containers. run/images.py does as much for them."""
        if self.lock and not self.interpreter:
            self.interpreter = Interpreter(ensure_venv(self.lock, self.stack.spec.python, progress), isolated=True)
        if self.interpreter and self.lacks_catalogue:
            progress("Listing LitGPT's models")
            query_catalogue(self.interpreter, self.versions["litgpt"])

    @property
    def catalogue(self) -> Catalogue | None:
        return known_catalogue(self.stack, self.versions.get("litgpt"))

    @property
    def lacks_catalogue(self) -> bool:
        return self.needs_catalogue and self.catalogue is None

    @property
    def _may_have_other_torch(self) -> bool:
        """Until its image has been looked into."""
        return self.site.in_containers and self.installed is None and not self.pinned_torch

    @property
    def _locked_torch(self) -> str | None:
        """The lock's torch, where the base image's own stands in for it."""
        return self.lock.versions().get("torch") if self.lock and self.installed and self.installed.kept else None

    @property
    def match(self) -> StackMatch:
        if self.is_foreign and self.changes:
            return "different"
        if self._locked_torch and self.installed and not self.installed.own_base:
            ours, theirs = Version(self.versions["torch"]), Version(self._locked_torch)
            if ours.major != theirs.major or abs(ours.minor - theirs.minor) > 1:
                return "different"
        stands_in = self.stack.spec.stands_in_for or self._locked_torch or self._may_have_other_torch
        return "approximate" if stands_in else "exact"

    def describe(self) -> str:
        name = self._where if self.is_foreign else self.stack.name
        text = f"{name} ({', '.join(f'{each} {self.versions[each]}' for each in _SHOWN if each in self.versions)})"
        if self.is_foreign and self.changes:
            return f"{text}, different from stack {self.stack.name}: {'; '.join(self.changes)}"
        reasons = [f"it stands in for {self.stack.spec.stands_in_for}"] if self.stack.spec.stands_in_for else []
        if self._locked_torch:
            reasons.append(f"torch is the base image's own, not the lock's {self._locked_torch}")
        elif self._may_have_other_torch:
            reasons.append("a base image with a torch of its own keeps it")
        text += f", {self.match}: {'; '.join(reasons)}" if reasons else ""
        return f"{text}; pins moved {', '.join(self.changes)}" if self.changes else text

    def require_support(self, variant: Variant, on_cpu: bool) -> None:
        """Refuse what the versions alone show to be impossible, before anything is installed."""
        compiler = variant.resolved_flags.compiler
        where = self._where if self.is_foreign else f"stack {self.stack.name}"
        if self.site.runtime == "current" and (unmet := differences(self.pins, self.versions)):
            raise CannotRun(f"runtime current cannot apply pins: {'; '.join(unmet)}")
        for name in [
            "torch",
            *["litgpt"] * (variant.source.kind == "litgpt"),
            *["lightning-thunder"] * bool(compiler.executors),
        ]:
            if self.complete and name not in self.versions:
                raise CannotRun(f"{where} has no {name}")
        if not self.complete:  # Pins may yet move the others.
            return
        torch, thunder = self.versions["torch"], self.versions.get("lightning-thunder", "0")
        too_old = not self._may_have_other_torch and Version(torch) < _FIRST_CPU_FSDP2
        if variant.resolved_flags.sharding.kind == "fsdp2" and on_cpu and too_old:
            raise CannotRun(f"FSDP2 does not run on the CPU in torch {torch}, which {where} has")
        # A build from source has no date in its version, so only the worker can tell.
        dated = Version(thunder).dev != 0
        if compiler.kind == "thunder_fx" and dated and Version(thunder) < _FIRST_THUNDERFX:
            raise CannotRun(f"ThunderFX is not in Thunder {thunder}, which {where} has")
