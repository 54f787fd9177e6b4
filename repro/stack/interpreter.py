"""The interpreters that hold a stack, and how the worker is started in one.

An interpreter is a cached virtual environment, the running Python (`runtime: current`), or an environment under
/opt/repro in one of our images. Images that older releases built must still run, so that layout never changes.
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
from repro.utils.paths import PACKAGE

_WORKER_PACKAGES = ("registry", "protocol", "worker")
_PYTHON_SETTINGS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
COMPILER_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUDA_CACHE_PATH",
)
"""The variables that name the compilers' caches. Most default to the home folder, which may be shared or read-only."""


def source_files(folder: Path) -> list[Path]:
    """Return the Python and C files under a folder of this package, in order."""
    return sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))


def worker_source() -> dict[str, str]:
    """Return the text of every file that the worker needs, by its path from the folder above this package."""
    files = [PACKAGE / "__init__.py", *(path for name in _WORKER_PACKAGES for path in source_files(PACKAGE / name))]
    return {f"repro/{path.relative_to(PACKAGE)}": path.read_text(encoding="utf-8") for path in files}


@dataclass(frozen=True)
class WorkerCommand:
    """The command line, working folder and environment variables with which to start the worker."""

    arguments: list[str]
    folder: Path
    environment: dict[str, str]


@dataclass(frozen=True)
class Interpreter:
    """A Python executable in which a stack is installed."""

    path: Path
    isolated: bool
    """Whether to hide the user's PYTHONPATH, PYTHONHOME and VIRTUAL_ENV from it."""
    environment: dict[str, str] = field(default_factory=dict)
    """Environment variables that the stack needs."""

    @contextmanager
    def worker(self, *arguments: str, source: dict[str, str] | None = None) -> Iterator[WorkerCommand]:
        """Yield the command that runs the worker, from a temporary copy of `source` or of the worker's own files.

        Running it from where the host is installed would let the host's packages shadow those of the stack.
        """
        with tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch)
            for path, text in (source or worker_source()).items():
                write_text(folder / path, text)
            # PYTHONSAFEPATH would hide the working folder from `-m`.
            hidden = ("PYTHONSAFEPATH", *(_PYTHON_SETTINGS if self.isolated else ()))
            environment = {key: value for key, value in os.environ.items() if key not in hidden}
            environment["PATH"] = os.pathsep.join([str(self.path.parent), os.environ.get("PATH", os.defpath)])
            for name in COMPILER_CACHES:
                (cache := folder / "compiler-caches" / name.lower()).mkdir(parents=True)
                environment[name] = str(cache)
            environment.update(self._stack_variables(), TMPDIR=scratch, PYTHONUNBUFFERED="1")
            yield WorkerCommand([str(self.path), "-m", "repro.worker", *arguments], folder, environment)

    def _stack_variables(self) -> dict[str, str]:
        """Return the variables that the stack needs, without losing a GPU driver that the library path has gained.

        A stack's library path is fixed when its image is built. An NGC image adds a newer driver when it starts.
        """
        if "LD_LIBRARY_PATH" not in self.environment:
            return self.environment
        own = self.environment["LD_LIBRARY_PATH"].split(os.pathsep)
        gained = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry not in own]
        drivers = [entry for entry in gained if entry and os.access(Path(entry, "libcuda.so.1"), os.R_OK)]
        return self.environment | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*drivers, *own]))}


def installed_versions() -> dict[str, str]:
    """Return the running Python's package versions. Of two copies of a package, the one that is imported counts."""
    packages = reversed(list(distributions()))
    return {canonicalize_name(package.metadata["Name"] or ""): package.version for package in packages}


def differences(requirements: list[str], versions: dict[str, str]) -> list[str]:
    """Return one line for each requirement that `versions` does not meet."""
    lines = []
    for requirement in requirements:
        name, allowed = package_name(requirement), Requirement(requirement).specifier
        if name not in versions or not allowed.contains(versions[name], prereleases=True):
            wanted = pinned_version(requirement) or str(allowed) or "any version"
            lines.append(f"{name} is {versions.get(name, 'absent')}, not {wanted}")
    return lines


ROOT = PurePosixPath("/opt/repro")
"""The folder inside an image that holds all that we add. It is laid out like a checkout."""
IMAGE = "image.json"
"""The file under `ROOT` with the image's tag and base."""
ANY_STACK = "*"
"""A key that stands for the first stack of an image, whichever that is."""
ARGUMENTS = "arguments.json"
"""The file under `ROOT` with the arguments with which the image runs its case."""


@dataclass(frozen=True)
class InstalledStack:
    """A stack as an image really holds it. It is stored there as `stacks/KEY/stack.json`."""

    key: str
    lock: str
    """The text of the lock that was installed."""
    versions: dict[str, str]
    kept: list[str]
    """The packages that come from the base image and not from the lock."""
    own_base: bool
    """Whether the base image is the one that the stack names."""
    moved: list[str]
    """The changes that pins made to the lock."""
    environment: dict[str, str]
    """Environment variables that the stack needs, such as a library path without the base's torch."""

    @property
    def interpreter(self) -> Interpreter:
        """Return the stack's interpreter, which exists only inside the image."""
        return Interpreter(Path(stack_folder(self.key), "bin", "python"), True, self.environment)


def stack_key(spec: StackSpec, pins: list[str], pinned_torch: bool) -> str:
    """Return a name for a stack with pins, by which it can be looked up in an image without resolving anything."""
    return digest(header(spec), *sorted(pins), str(pinned_torch))


def stack_folder(key: str) -> PurePosixPath:
    """Return the virtual environment of a stack inside an image."""
    return ROOT / "stacks" / key


def this_image() -> Image | None:
    """Return the image that this process runs in, or None unless it is one of ours."""
    path = PACKAGE.parent / IMAGE
    return Image(**json.loads(path.read_bytes())) if path.parent == Path(ROOT) and path.exists() else None


def installed_stack(key: str) -> InstalledStack | None:
    """Return the stack with this key in the image that this process runs in, or None if there is none."""
    paths = sorted(Path(ROOT).glob(f"stacks/{key}/stack.json")) if this_image() else []
    return InstalledStack(**json.loads(paths[0].read_bytes())) if paths else None
