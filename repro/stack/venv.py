"""A cached virtual environment for each lock.

Compiles an environment's modules once, so that no rank has to. That is most of the time of an install.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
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
"""Written last: a folder without it is what an interrupted install left."""


def venv_python(lock: Lock, python_range: str) -> Path:
    tag = f"py{sys.version_info.major}.{sys.version_info.minor}" if _ours_fits(python_range) else "other"
    return cache_part("venvs") / f"{lock.digest}-{tag}" / "bin" / "python"


def _ours_fits(python_range: str) -> bool:
    return platform.python_version() in SpecifierSet(python_range, prereleases=True)


def ensure_venv(lock: Lock, python_range: str, progress: Progress) -> Path:
    """The interpreter of the environment that holds `lock`, installed first if need be."""
    python = venv_python(lock, python_range)
    folder = python.parent.parent
    waiting = partial(progress, "Waiting for another run to finish installing this stack")
    with file_lock(held_part("venvs") / f"{folder.name}.lock", waiting) as descriptor:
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
            shutil.rmtree(folder, ignore_errors=True)  # It may be what filled the disk.
            raise
    return python


def _install(lock: Lock, python_range: str, folder: Path, progress: Progress, descriptor: int) -> None:
    request = sys.executable if _ours_fits(python_range) else _pyenv_python(python_range) or python_range
    try:
        run_uv(["venv", "--python", request, folder], f"find a Python {python_range}", progress, [descriptor])
    except CannotRun as error:  # uv has looked on the PATH, and has tried to download one.
        raise CannotRun(f"this stack needs {_how_to_get(python_range)}. Meanwhile uv {error}") from None
    (folder / "lock.txt").write_text(lock.text, encoding="utf-8")
    sync = ["pip", "sync", "--python", str(folder / "bin" / "python"), "--require-hashes", *links_for(lock.text)]
    run_uv([*sync, folder / "lock.txt"], "install the stack", progress, [descriptor])
    compile_bytecode(folder, _most_alike(folder, lock), [descriptor])
    (folder / _FINISHED).touch()


def missing_python(python_range: str) -> str | None:
    """Return a Python in the range with the command that supplies it, or None if this machine has one."""
    if _ours_fits(python_range) or _pyenv_python(python_range):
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
    """The finished environment that shares most of this one's packages, torch first."""
    ours = lock.versions()

    def shared(other: Path) -> tuple[bool, int]:
        theirs = Lock((other / "lock.txt").read_text(encoding="utf-8")).versions()
        return theirs.get("torch") == ours.get("torch"), len(theirs.items() & ours.items())

    others = (each.parent for each in folder.parent.glob(f"*/{_FINISHED}") if (each.parent / "lock.txt").exists())
    return max(others, key=shared, default=None)


def compile_bytecode(environment: Path, like: Path | None, keep_open: Sequence[int] = ()) -> None:
    """uv links one copy of a package into every environment, so what `like` has compiled serves here too."""
    for cache in like.glob("lib/**/__pycache__") if like else ():
        assert like is not None
        ours = environment / cache.relative_to(like)
        for compiled in cache.iterdir():
            source = f"{compiled.name.partition('.')[0]}.py"
            with suppress(OSError):
                if (ours.parent / source).samefile(cache.parent / source):
                    ours.mkdir(exist_ok=True)
                    os.link(compiled, ours / compiled.name)
    # It fails on the templates and Python 2 files that some packages ship, which nothing imports.
    options = ["-I", "-W", "ignore", "-m", "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/"]
    command = [str(environment / "bin" / "python"), *options, str(environment / "lib")]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=keep_open)
