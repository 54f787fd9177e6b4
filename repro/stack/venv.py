"""Installs each lock once into a cached virtual environment.

An install also compiles the environment's modules, so that no rank has to. That takes most of its time.
"""

import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet

from repro.stack.lock import Lock
from repro.stack.spec import oldest_python
from repro.stack.uv import Progress, links_for, run_uv
from repro.utils.cache import cache_part, file_lock, held_part, used
from repro.utils.errors import CannotRun

_FINISHED = "finished"
"""The file that an install writes last. A folder without it was left by an interrupted install."""


def venv_python(lock: Lock, python_range: str) -> Path:
    """Return the interpreter of the cached environment for a lock, which may not be installed yet."""
    tag = f"py{sys.version_info.major}.{sys.version_info.minor}" if _running_python_fits(python_range) else "other"
    return cache_part("venvs") / f"{lock.digest}-{tag}" / "bin" / "python"


def _running_python_fits(python_range: str) -> bool:
    return platform.python_version() in SpecifierSet(python_range, prereleases=True)


def ensure_venv(lock: Lock, python_range: str, progress: Progress) -> Path:
    """Return the interpreter of the cached environment for a lock, after installing it if necessary."""
    python = venv_python(lock, python_range)
    folder = python.parent.parent
    on_wait = partial(progress, "Waiting for another run to finish installing this stack")
    with file_lock(held_part("venvs") / f"{folder.name}.lock", on_wait) as descriptor:
        if (folder / _FINISHED).exists() and python.exists():
            used(folder)
            return python
        versions = lock.versions()
        progress(f"Installing {len(versions)} packages with torch {versions.get('torch', 'absent')}, once")
        (folder / _FINISHED).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            _install(lock, python_range, folder, progress, descriptor)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # The failed install may be what filled the disk.
            raise
    return python


def _install(lock: Lock, python_range: str, folder: Path, progress: Progress, descriptor: int) -> None:
    """Create, fill and compile an environment. Every child process inherits the file lock `descriptor`."""
    request = sys.executable if _running_python_fits(python_range) else _pyenv_python(python_range) or python_range
    try:
        run_uv(["venv", "--python", request, folder], f"find a Python {python_range}", progress, [descriptor])
    except CannotRun as error:  # uv has looked on the PATH, and has tried to download one.
        raise CannotRun(f"this stack needs {_how_to_get(python_range)}. Meanwhile uv {error}") from None
    (folder / "lock.txt").write_text(lock.text, encoding="utf-8")
    python = folder / "bin" / "python"
    sync = ["pip", "sync", "--python", str(python), "--require-hashes", *lock.install_options, *links_for(lock.text)]
    run_uv([*sync, folder / "lock.txt"], "install the stack", progress, [descriptor])
    if similar := _most_alike(folder, lock):
        _share_bytecode(similar, folder)
    # compileall fails on the templates and Python 2 files in some packages. Nothing imports those, so that is ignored.
    # With -S, no .pth file of the new packages runs.
    options = [
        "-IS",
        "-W",
        "ignore",
        "-m",
        "compileall",
        "-qq",
        "-j0",
        "-x",
        "site-packages/.*/tests/",
        f"{folder}/lib",
    ]
    subprocess.run([python, *options], stdin=subprocess.DEVNULL, capture_output=True, pass_fds=[descriptor])
    (folder / _FINISHED).touch()


def missing_python(python_range: str) -> str | None:
    """Return a Python in the range with the command that supplies it, or None if this machine has one."""
    if _running_python_fits(python_range) or _pyenv_python(python_range):
        return None
    try:
        run_uv(["python", "find", python_range], f"find a Python {python_range}", lambda line: None)
    except CannotRun:
        return _how_to_get(python_range)
    return None


def _how_to_get(python_range: str) -> str:
    version = oldest_python(python_range)
    return f"Python {version}; run `uv python install {version}` or `pyenv install {version}`"


def _pyenv_python(python_range: str) -> str | None:
    """Return a Python in the range that pyenv has installed. uv sees only the one that pyenv has selected."""
    if shutil.which("pyenv") is None:
        return None
    listed = subprocess.run(["pyenv", "whence", "--path", "python3"], capture_output=True, text=True).stdout
    pythons = re.findall(r"^(.*/versions/(\d+\.\d+\.\d+)/bin/python3)$", listed, re.MULTILINE)
    return next((path for path, version in reversed(pythons) if version in SpecifierSet(python_range)), None)


def _most_alike(folder: Path, lock: Lock) -> Path | None:
    """Return the finished environment that shares most packages with a lock, preferring one with the same torch."""
    versions = lock.versions()

    def shared(other: Path) -> tuple[bool, int]:
        other_versions = Lock((other / "lock.txt").read_text(encoding="utf-8")).versions()
        return other_versions.get("torch") == versions.get("torch"), len(other_versions.items() & versions.items())

    others = (path.parent for path in folder.parent.glob("*/lock.txt") if (path.parent / _FINISHED).exists())
    return max(others, key=shared, default=None)


def _share_bytecode(source: Path, target: Path) -> None:
    """Hard-link the bytecode of one environment into another, for the modules that are the same file in both.

    uv hard-links one copy of a package into every environment, but its `--compile-bytecode` would compile and store
    the bytecode again for each. docs/stacks.md has the cost of that.
    """
    for compiled in source.glob("lib/**/__pycache__/*"):
        module = compiled.parent.with_name(f"{compiled.name.partition('.')[0]}.py")
        link = target / compiled.relative_to(source)
        with suppress(OSError):
            if module.samefile(target / module.relative_to(source)):
                link.parent.mkdir(exist_ok=True)
                link.hardlink_to(compiled)
