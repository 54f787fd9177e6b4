"""A cached virtual environment for each lock."""

import fcntl
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.specifiers import SpecifierSet

from repro.base.paths import cache_folder
from repro.stack.lock import Lock
from repro.stack.uv import Progress, run_uv

_FINISHED = "finished"
"""Written last: a folder without it is what an interrupted install left."""


def ensure_venv(lock: Lock, python_range: str, progress: Progress) -> Path:
    """The interpreter of the environment that holds `lock`, installed first if need be."""
    ours = platform.python_version() in SpecifierSet(python_range, prereleases=True)
    tag = f"py{sys.version_info.major}.{sys.version_info.minor}" if ours else "other"
    folder = cache_folder() / "venvs" / f"{lock.digest}-{tag}"
    python = folder / "bin" / "python"
    with _exclusive(folder.with_name(f"{folder.name}.lock"), progress) as descriptor:
        if (folder / _FINISHED).exists() and python.exists():
            return python
        versions = lock.versions()
        progress(f"Installing {len(versions)} packages with torch {versions.get('torch', 'absent')}, once")
        (folder / _FINISHED).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        request = sys.executable if ours else python_range
        run_uv(["venv", "--python", request, folder], f"find a Python {python_range}", progress, [descriptor])
        (folder / "lock.txt").write_text(lock.text, encoding="utf-8")
        sync = ["pip", "sync", "--python", str(python), "--require-hashes", "--compile-bytecode"]
        run_uv([*sync, folder / "lock.txt"], "install the stack", progress, [descriptor])
        (folder / _FINISHED).touch()
    return python


@contextmanager
def _exclusive(path: Path, progress: Progress) -> Iterator[int]:
    """Hold a lock whose descriptor uv can inherit, so that it is still held if we die and uv lives on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("Waiting for another run to finish installing this stack")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
