"""An interpreter that holds a stack, and how the worker is started in it.

What the running interpreter holds, for `runtime: current`.

What one of our images holds, as seen from inside it or as its nodes tell it.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repro.protocol.io import write_text
from repro.protocol.records import Image
from repro.stack.lock import digest, header
from repro.stack.spec import StackSpec, package_name, pinned_version
from repro.utils import paths
from repro.utils.paths import PACKAGE

_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


def source_files(folder: Path) -> list[Path]:
    """Return the Python and C files under a folder of this package, in order."""
    return sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))


def worker_source() -> dict[str, str]:
    """The worker's files, by their paths."""
    files = [
        PACKAGE / "__init__.py",
        *source_files(PACKAGE / "registry"),
        *source_files(PACKAGE / "protocol"),
        *source_files(PACKAGE / "worker"),
    ]
    return {f"repro/{path.relative_to(PACKAGE)}": path.read_text(encoding="utf-8") for path in files}


@dataclass(frozen=True)
class WorkerCommand:
    arguments: list[str]
    folder: Path
    environment: dict[str, str]


@dataclass(frozen=True)
class Interpreter:
    path: Path
    isolated: bool
    """Keep the user's own Python path away from it."""
    environment: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def worker(self, *arguments: str, source: dict[str, str] | None = None) -> Iterator[WorkerCommand]:
        """The worker runs from a copy of itself alone, so that none of the host's packages shadows the stack's."""
        with tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            for path, text in (source or worker_source()).items():
                write_text(folder / path, text)
            environment = {key: value for key, value in os.environ.items() if not (self.isolated and key in _FOREIGN)}
            environment.pop("PYTHONSAFEPATH", None)  # It would hide the working folder from `-m`.
            environment["PATH"] = os.pathsep.join([str(self.path.parent), os.environ.get("PATH", os.defpath)])
            environment.update(self.environment, TMPDIR=name, PYTHONUNBUFFERED="1")  # Caches go with the folder.
            yield WorkerCommand([str(self.path), "-m", "repro.worker", *arguments], folder, environment)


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


ROOT = PurePosixPath("/opt/repro")
"""Inside an image. It is laid out like a checkout."""
IMAGE = "image.json"
ARGUMENTS = "arguments.json"
"""Those with which the image runs its case."""


@dataclass(frozen=True)
class InstalledStack:
    """`stacks/KEY/stack.json`."""

    key: str
    lock: str
    versions: dict[str, str]
    kept: list[str]
    """The packages that are the base image's and not the lock's."""
    own_base: bool
    """The base is the one that the stack names."""
    moved: list[str]
    """What pins changed in the lock."""
    environment: dict[str, str]

    @property
    def interpreter(self) -> Interpreter:
        return Interpreter(Path(stack_folder(self.key), "bin", "python"), True, self.environment)


def stack_key(spec: StackSpec, pins: list[str], pinned_torch: bool) -> str:
    """Names what was asked for, so that it can be looked up in an image without resolving anything."""
    return digest(header(spec), *sorted(pins), str(pinned_torch))


def stack_folder(key: str) -> PurePosixPath:
    return ROOT / "stacks" / key


def this_image() -> Image | None:
    """The image that we are running in, if it is one of ours."""
    path = paths.PACKAGE.parent / IMAGE
    return Image(**json.loads(path.read_bytes())) if path.parent == Path(ROOT) and path.exists() else None


def installed_stack(key: str) -> InstalledStack | None:
    path = Path(stack_folder(key), "stack.json")
    return InstalledStack(**json.loads(path.read_bytes())) if this_image() and path.exists() else None
