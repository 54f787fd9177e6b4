"""The stages of docker/Dockerfile: what each holds, and so what its tag is."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from packaging.specifiers import SpecifierSet

from repro.container.base_image import BaseImage, built_with_torch
from repro.container.context import File, packages, tree
from repro.protocol.io import to_jsonable
from repro.stack.interpreter import ARGUMENTS, InstalledStack
from repro.stack.lock import Lock, header
from repro.stack.spec import Stack
from repro.stack.uv import Progress
from repro.utils import paths
from repro.utils.errors import CannotRun

Probe = Callable[[], BaseImage]


class Stage(Protocol):
    @property
    def kind(self) -> str:
        """Its name in the Dockerfile."""

    @property
    def repository(self) -> str: ...

    def identity(self) -> list[File]:
        """All that decides its content, besides its parent. Cheap, and needs no engine."""

    def files(self, probe: Probe, progress: Progress) -> AbstractContextManager[list[File]]:
        """What it adds to /opt/repro."""


def instructions(kind: str) -> str:
    """A stage of the Dockerfile, less its FROM and its comments."""
    lines = (paths.DOCKER / "Dockerfile").read_text(encoding="utf-8").splitlines(keepends=True)
    parts = re.split(r"^FROM \S+ AS (\w+)\n", "".join(each for each in lines if each[0] not in "#\n"), flags=re.M)
    return str(parts[parts.index(kind) + 1])


@dataclass(frozen=True)
class StackStage:
    stack: Stack
    key: str
    lock: Lock
    gpu_lock: Callable[[], Lock]
    """Resolved only if it is needed."""
    moved: list[str]
    pinned_torch: bool
    own_base: bool
    kind: str = field(default="stack", init=False)
    repository: str = field(default="stack", init=False)

    def identity(self) -> list[File]:
        gpus = self.stack.for_gpus()
        for_gpus = gpus.lock_path.read_text(encoding="utf-8") if gpus.lock_path.exists() else header(gpus.spec)
        gpu_part = for_gpus if self.stack.spec.gpu else ""
        return [_finish(), File("lock", f"{self.key}{self.own_base}{self.lock.text}{gpu_part}".encode())]

    @contextmanager
    def files(self, probe: Probe, progress: Progress) -> Iterator[list[File]]:
        base, spec = probe(), self.stack.spec
        if base.python not in SpecifierSet(spec.python):
            raise CannotRun(f"the base image has Python {base.python}, and stack {self.stack.name} needs {spec.python}")
        lock, kept, left_out = self.lock, [], set()
        if "torch" in base.versions and not self.pinned_torch:
            kept = base.keeps(lock.versions(base.python))
            left_out = {name for name in lock.versions(base.python) if built_with_torch(name) or name in kept}
        elif spec.gpu and base.python in SpecifierSet(self.stack.for_gpus().spec.python):
            lock = self.gpu_lock()
        added = lock.without(left_out)
        versions = added.versions(base.python) | {name: base.versions[name] for name in kept}
        planned = InstalledStack(self.key, lock.text, versions, kept, self.own_base, self.moved, {})
        whose = "the base's " * bool(kept)
        progress(f"Building an image of {self.stack.name} with {whose}torch {versions.get('torch', 'absent')}, once")
        with packages(added.text, base, f"stacks/{self.key}", progress) as files:
            yield [
                *files,
                _finish(),
                File(f"stacks/{self.key}/planned.json", json.dumps(to_jsonable(planned)).encode()),
            ]


@dataclass(frozen=True)
class OwnStackStage:
    """Makes a stack of the base's own packages, and installs none."""

    key: str
    kind: str = field(default="stack", init=False)
    repository: str = field(default="stack", init=False)

    def identity(self) -> list[File]:
        return [_finish(), File("own", self.key.encode())]

    @contextmanager
    def files(self, probe: Probe, progress: Progress) -> Iterator[list[File]]:
        versions = probe().versions
        if missing := [each for each in ("torch", "numpy") if each not in versions]:
            raise CannotRun(f"the image's python3 has no {missing[0]}")
        planned = InstalledStack(self.key, "", versions, sorted(versions), False, [], {})
        yield [_finish(), File(f"stacks/{self.key}/planned.json", json.dumps(to_jsonable(planned)).encode())]


class RunnerStage:
    kind = repository = "runner"

    def identity(self) -> list[File]:
        scripts = [File(f"bin/{name}", paths.DOCKER / "scripts" / name, True) for name in ("entrypoint", "repro")]
        # Not the shipped cases: editing one must not rebuild this stage.
        code = [each for each in tree(paths.PACKAGE, "repro") if not each.name.startswith("repro/data/")]
        return [
            *scripts,
            *(each for each in code if each.name.endswith((".py", ".c", ".h", ".html"))),
            *tree(paths.DOCKER, "docker"),
        ]

    @contextmanager
    def files(self, probe: Probe, progress: Progress) -> Iterator[list[File]]:
        progress("Adding repro to the image")
        with packages((paths.DOCKER / "tools.txt").read_text(encoding="utf-8"), probe(), "tools", progress) as files:
            yield [*files, *self.identity()]


@dataclass(frozen=True)
class CaseStage:
    name: str
    contents: dict[str, str]
    """By file name: the case, and what lies beside it."""
    arguments: list[str]
    kind: str = field(default="case", init=False)

    @property
    def repository(self) -> str:
        return "-".join(re.findall(r"[a-z0-9]+", self.name.lower()[:64])) or "case"

    def identity(self) -> list[File]:
        files = [File(f"cases/{name}", text.encode()) for name, text in self.contents.items()]
        return [*files, File(ARGUMENTS, json.dumps(self.arguments).encode())]

    @contextmanager
    def files(self, probe: Probe, progress: Progress) -> Iterator[list[File]]:
        yield self.identity()


def _finish() -> File:
    return File("scripts/finish.py", paths.DOCKER / "scripts" / "finish.py")
