"""The software of one variant: what is known of it beforehand, and making it ready."""

import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from repro.base.errors import CannotRun
from repro.case.variant import Variant
from repro.checks.question import StackMatch
from repro.launch.site import Site
from repro.stack.catalogue import Catalogue, known_catalogue, query_catalogue
from repro.stack.current import differences, installed_versions
from repro.stack.interpreter import Interpreter
from repro.stack.lock import Lock, base_lock, committed_lock, moved, pinned_lock
from repro.stack.spec import Stack, override, package_name, pinned_version
from repro.stack.uv import Progress
from repro.stack.venv import ensure_venv

_SHOWN = ("torch", "lightning-thunder", "litgpt")
_FIRST_THUNDERFX = Version("0.2.0.dev20240819")
_FIRST_CPU_FSDP2 = Version("2.6.0.dev0")
"""Earlier releases are known to refuse. The worker probes the later ones."""


@dataclass
class Software:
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

    @classmethod
    def of(cls, stack: Stack, pins: list[str], site: Site) -> "Software":
        wanted = override(stack.spec.packages, pins)
        if site.runtime == "current":
            versions = installed_versions()
            here = Interpreter(Path(sys.executable), isolated=False)
            return cls(stack, pins, site, versions, True, changes=differences(wanted, versions), interpreter=here)
        lock = committed_lock(stack)
        if lock and not pins:
            return cls(stack, pins, site, lock.versions(), True, lock)
        versions = {package_name(each): version for each in wanted if (version := pinned_version(each))}
        return cls(stack, pins, site, versions, False)

    def resolve(self, progress: Progress) -> None:
        if not self.complete:
            base = base_lock(self.stack, progress)
            self.lock = pinned_lock(self.stack.spec, base, self.pins, progress)
            self.versions, self.complete, self.changes = self.lock.versions(), True, moved(base, self.lock)

    def install(self, progress: Progress) -> None:
        if self.lock and not self.interpreter:
            self.interpreter = Interpreter(ensure_venv(self.lock, self.stack.spec.python, progress), isolated=True)
        if self.interpreter and self.catalogue is None:
            progress("Listing LitGPT's models")
            query_catalogue(self.interpreter, self.versions["litgpt"])

    @property
    def catalogue(self) -> Catalogue | None:
        return known_catalogue(self.stack, self.versions.get("litgpt"))

    @property
    def match(self) -> StackMatch:
        if self.site.runtime == "current" and self.changes:
            return "different"
        return "approximate" if self.stack.spec.stands_in_for else "exact"

    def describe(self) -> str:
        name = "this interpreter" if self.site.runtime == "current" else self.stack.name
        text = f"{name} ({', '.join(f'{each} {self.versions[each]}' for each in _SHOWN if each in self.versions)})"
        if self.match == "different":
            return f"{text}, different from stack {self.stack.name}: {'; '.join(self.changes or [])}"
        if self.match == "approximate":
            text += f", approximate: it stands in for {self.stack.spec.stands_in_for}"
        return f"{text}; pins moved {', '.join(self.changes)}" if self.changes else text

    def require_support(self, variant: Variant, on_cpu: bool) -> None:
        """Refuse what the versions alone show to be impossible, before anything is installed."""
        compiler = variant.meaning.compiler
        where = "this interpreter" if self.site.runtime == "current" else f"stack {self.stack.name}"
        if self.site.runtime == "current" and (unmet := differences(self.pins, self.versions)):
            raise CannotRun(f"runtime current cannot apply pins: {'; '.join(unmet)}")
        for name in ["torch", "litgpt", *["lightning-thunder"] * bool(compiler.executors)]:
            if self.complete and name not in self.versions:
                raise CannotRun(f"{where} has no {name}")
        if not self.complete:  # Pins may yet move the others.
            return
        torch, thunder = self.versions["torch"], self.versions.get("lightning-thunder", "0")
        if variant.meaning.sharding.kind == "fsdp2" and on_cpu and Version(torch) < _FIRST_CPU_FSDP2:
            raise CannotRun(f"FSDP2 does not run on the CPU in torch {torch}, which {where} has")
        # A build from source has no date in its version, so only the worker can tell.
        dated = Version(thunder).dev != 0
        if compiler.kind == "thunder_fx" and dated and Version(thunder) < _FIRST_THUNDERFX:
            raise CannotRun(f"ThunderFX is not in Thunder {thunder}, which {where} has")
