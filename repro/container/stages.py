"""What each stage of an image adds to /opt/repro, and how a stack is fitted to the base image.

An image is a base, one stage for each stack, one for `repro` itself (the runner) and optionally one for a case. A stage
states its small files and the inputs of its install cheaply, because its tag is computed from them. It probes the base
and installs its packages only when it is really built.
"""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from repro.container.docker_client import DockerDaemon
from repro.protocol.io import write_json
from repro.stack.interpreter import ARGUMENTS, ROOT, InstalledStack
from repro.stack.lock import Lock, header
from repro.stack.spec import Stack
from repro.stack.uv import Progress, links_for, run_uv
from repro.utils import paths
from repro.utils.errors import CannotRun

_GLIBC_TAGS = (17, 28, *range(31, 41))
"""The manylinux tags that uv can install for."""
_BUILT_WITH_TORCH = re.compile(r"torch|torchvision|torchaudio|(pytorch-)?triton|nvfuser.*|nvidia-.*|cuda-.*")


def built_with_torch(package: str) -> bool:
    """Return whether a package is torch, is compiled against torch, or is one of torch's CUDA libraries."""
    return _BUILT_WITH_TORCH.fullmatch(package) is not None


@dataclass(frozen=True)
class BaseImage:
    """The Python of a base image, as docker/scripts/probe.py describes it."""

    python: str
    """The major and minor version, such as 3.10."""
    machine: str
    glibc: str
    versions: dict[str, str]
    """The version of every installed package, by name."""
    torch_requires: list[str]
    """The requirements of the image's torch, if it has one."""

    @classmethod
    def probe(cls, daemon: DockerDaemon, image: str) -> "BaseImage":
        """Describe an image by running the probe in a container of it."""
        script = (paths.DOCKER / "scripts" / "probe.py").read_text(encoding="utf-8")
        return cls(**json.loads(daemon.output(image, ["python3", "-c", script], "run python3 in the base image")))

    @property
    def platform(self) -> str:
        """Return the newest `--python-platform` of uv whose wheels run on this image."""
        minor = int(self.glibc.split(".")[1]) if self.glibc else 0
        if minor < _GLIBC_TAGS[0]:
            raise CannotRun("the base image has no glibc of 2.17 or later, which torch needs")
        return f"{self.machine}-manylinux_2_{max(tag for tag in _GLIBC_TAGS if tag <= minor)}"

    def packages_to_keep(self, locked: dict[str, str]) -> list[str]:
        """Return the packages that must not be replaced by the `locked` versions if the base's torch is to work."""
        # A torch that was compiled against NumPy 1 cannot exchange arrays with NumPy 2.
        names = {name for name in self.versions if built_with_torch(name) or name == "numpy"}
        for requirement in map(Requirement, self.torch_requires):
            name = canonicalize_name(requirement.name)
            if name in locked and name in self.versions and not requirement.specifier.contains(locked[name], True):
                names.add(name)
        return sorted(names)


class ImageStage:
    """One build of docker/Dockerfile. By default it is a stack's stage that adds nothing."""

    target = "environments"
    """The stage of the Dockerfile at which the build stops."""
    repository = "stack"
    """The part of the image's name between `thunder-repro/` and the tag."""

    def files(self) -> dict[str, bytes]:
        """Return the files that this stage copies, by their paths under /opt/repro."""
        return {}

    def install_inputs(self) -> object:
        """Return all that decides what `install` writes, apart from `files` and the parent image."""

    def install(self, folder: Path, probe: Callable[[], BaseImage], progress: Progress) -> None:
        """Write the packages into `folder`, which becomes /opt/repro. `probe` describes the parent image."""


@dataclass(frozen=True)
class StackStage(ImageStage):
    """Installs a stack's lock. A torch in the base image stays in place unless torch is under test."""

    stack: Stack
    key: str
    """The name of the stack's folder in the image, from `stack_key`."""
    lock: Lock
    gpu_lock: Callable[[], Lock]
    """Returns the lock with the stack's GPU group. It may have to be resolved, so it is called only if needed."""
    moved: list[str]
    """The changes that pins made to the lock."""
    pinned_torch: bool
    """Whether torch is under test, so that the base's torch must not stand in for it."""
    own_base: bool
    """Whether the base image is the one that the stack names."""

    def install_inputs(self) -> object:
        gpu_stack = self.stack.for_gpus()
        gpu_inputs = gpu_stack.lock_path.read_bytes() if gpu_stack.lock_path.exists() else header(gpu_stack.spec)
        return self.key, self.own_base, self.lock.text, gpu_inputs if self.stack.spec.gpu else None

    def install(self, folder: Path, probe: Callable[[], BaseImage], progress: Progress) -> None:
        base, spec = probe(), self.stack.spec
        if base.python not in SpecifierSet(spec.python):
            raise CannotRun(f"the base image has Python {base.python}, and stack {self.stack.name} needs {spec.python}")
        lock, kept, left_out = self.lock, [], set()
        if "torch" in base.versions and not self.pinned_torch:
            kept = base.packages_to_keep(lock.versions(base.python))
            left_out = {name for name in lock.versions(base.python) if built_with_torch(name) or name in kept}
        elif spec.gpu and base.python in SpecifierSet(self.stack.for_gpus().spec.python):
            lock = self.gpu_lock()
        added = lock.without(left_out)
        versions = added.versions(base.python) | {name: base.versions[name] for name in kept}
        torch = "the base's torch" if kept else "torch"
        progress(f"Building an image of {self.stack.name} with {torch} {versions.get('torch', 'absent')}, once")
        _install_packages(added.text, base, folder, f"stacks/{self.key}", progress)
        _write_plan(folder, InstalledStack(self.key, lock.text, versions, kept, self.own_base, self.moved, {}))


@dataclass(frozen=True)
class OwnStackStage(ImageStage):
    """Declares the base image's own packages to be a stack, for `--inside`. It installs nothing."""

    key: str

    def install_inputs(self) -> object:
        return self.key

    def install(self, folder: Path, probe: Callable[[], BaseImage], progress: Progress) -> None:
        versions = probe().versions
        if missing := [name for name in ("torch", "numpy") if name not in versions]:
            raise CannotRun(f"the image's python3 has no {missing[0]}")
        _write_plan(folder, InstalledStack(self.key, "", versions, sorted(versions), False, [], {}))


class RunnerStage(ImageStage):
    """Adds `repro` and its own dependencies. The shipped cases are left out, so that editing one rebuilds nothing."""

    target = repository = "runner"

    def files(self) -> dict[str, bytes]:
        source = [path for path in paths.PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h", ".html")]
        code = [path for path in source if not path.is_relative_to(paths.PACKAGE / "data")]
        return read_files(code, paths.PACKAGE) | read_files(paths.DOCKER.rglob("*"), paths.DOCKER)

    def install(self, folder: Path, probe: Callable[[], BaseImage], progress: Progress) -> None:
        progress("Adding repro to the image")
        _install_packages((paths.DOCKER / "tools.txt").read_text(encoding="utf-8"), probe(), folder, "tools", progress)
        for name in ("entrypoint", "repro"):
            _write_program(folder / "bin" / name, (paths.DOCKER / "scripts" / name).read_bytes())


class CaseStage(ImageStage):
    """Adds a case and the arguments with which the image runs it. `contents` has the case's files by name."""

    target = "files"

    def __init__(self, name: str, contents: dict[str, str], arguments: list[str]) -> None:
        self.repository = "-".join(re.findall(r"[a-z0-9]+", name.lower()[:64])) or "case"
        self._texts = {f"cases/{file}": text for file, text in contents.items()} | {ARGUMENTS: json.dumps(arguments)}

    def files(self) -> dict[str, bytes]:
        return {name: text.encode() for name, text in self._texts.items()}


def read_files(candidates: Iterable[Path], top: Path) -> dict[str, bytes]:
    """Read files under the folder `top`, and key them by paths that begin with that folder's name."""
    files = (path for path in candidates if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(top.parent)): path.read_bytes() for path in files}


def _install_packages(requirements: str, base: BaseImage, folder: Path, name: str, progress: Progress) -> None:
    """Install hashed requirements for the base's Python into `folder/name`, laid out as a virtual environment.

    uv runs here and not in the build, so it has the user's cache and index, whose credentials stay out of the image.
    """
    site_packages = folder / name / f"lib/python{base.python}/site-packages"
    platform = [f"--python={sys.executable}", f"--python-version={base.python}", f"--python-platform={base.platform}"]
    options = [*platform, f"--target={site_packages}", "--no-deps", "--require-hashes", *links_for(requirements)]
    with tempfile.NamedTemporaryFile(suffix=".txt") as lock_file:
        Path(lock_file.name).write_text(requirements, encoding="utf-8")
        doing = f"install packages for the image's Python {base.python}"
        run_uv(["pip", "install", *options, "-r", lock_file.name], doing, progress)
    (site_packages / ".lock").unlink(missing_ok=True)
    # A script's first line names the interpreter that installed it, which the image does not have.
    for path, script in read_files(site_packages.glob("bin/**/*"), site_packages / "bin").items():
        _write_program(folder / name / path, script.replace(sys.executable.encode(), bytes(ROOT / name / "bin/python")))
    shutil.rmtree(site_packages / "bin", ignore_errors=True)


def _write_program(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755)


def _write_plan(folder: Path, planned: InstalledStack) -> None:
    """Write what the stack should hold. docker/scripts/finish.py checks that, and then saves it as stack.json."""
    write_json(folder / "stacks" / planned.key / "planned.json", planned)
