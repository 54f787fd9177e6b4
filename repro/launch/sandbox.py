"""Runs a stranger's code under bubblewrap, and limits what it may use.

The code sees the system's programs and its stack, all read-only, and its own scratch folder. It has its own loopback
network and its own processes. It writes its records into the scratch folder too, so that the host never follows a
link that the code has made: only plain files are copied out, once all its processes are gone.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from repro.stack.interpreter import Interpreter
from repro.utils.text import size

MOST_PROCESSES = 256
MOST_MEMORY_SHARE = 0.75
"""The share of the memory that is available at the start which the processes may hold together."""
MOST_WRITTEN_BYTES = 8 * 10**9
MOST_RECORDED_BYTES = 200 * 10**6
"""The limit on the ranks' output and their other records."""
_MOST_FILES = 100_000

_SYSTEM_PATHS = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys/devices/system"]
_SYSTEM_PATHS += [f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "localtime", "os-release")]
_KEPT_VARIABLES = ("TMPDIR", "PYTHONUNBUFFERED")
_HOST_NAME = "sandbox"


def _isolating_arguments() -> list[str]:
    isolation = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", _HOST_NAME]
    system = [word for path in _SYSTEM_PATHS for word in ("--ro-bind-try", path, path)]
    return [
        str(shutil.which("bwrap")),
        *isolation,
        *system,
        "--proc",
        "/proc",
        "--remount-ro",
        "/proc",
        "--dev",
        "/dev",
    ]


@cache
def missing_sandbox() -> str | None:
    """Return why this machine has no sandbox, or None if it has one."""
    if shutil.which("bwrap") is None:
        return "there is no sandbox here: install the package bubblewrap"
    result = subprocess.run([*_isolating_arguments(), "true"], capture_output=True, text=True, errors="replace")
    return f"bubblewrap cannot make a sandbox here ({result.stderr.strip()})" if result.returncode else None


class Sandbox:
    """The sandbox of one launch. `folder` is where the launch's folder really lies while the ranks run."""

    def __init__(self, python: Interpreter, scratch: Path, launch_folder: Path) -> None:
        self._python, self._scratch, self._launch_folder = python, scratch, launch_folder
        self._most_memory = MOST_MEMORY_SHARE * psutil.virtual_memory().available
        self.folder = scratch / "launch"
        shutil.copytree(launch_folder, self.folder)

    def arguments(self) -> list[str]:
        """Return the command line to put before the worker's."""
        files = {"hosts": f"127.0.0.1 localhost {_HOST_NAME}\n::1 localhost\n::ffff:127.0.0.1 localhost\n"}
        files["passwd"] = f"sandbox:x:{os.getuid()}:{os.getgid()}::{self._scratch}:/bin/sh\n"
        # A virtual environment's interpreter is a link into the Python that it was made from.
        mounts = {str(path): path for path in (self._python.path.parents[1], self._python.path.resolve().parents[1])}
        for name, text in files.items():
            mounts[f"/etc/{name}"] = self._scratch / name
            mounts[f"/etc/{name}"].write_text(text, encoding="utf-8")
        arguments = _isolating_arguments()
        for name in ("/tmp", "/dev/shm"):  # They count as what the code has written, and end with the scratch folder.
            (folder := self._scratch / Path(name).name).mkdir()
            arguments += ["--bind", str(folder), name]
        arguments += [word for inside, path in mounts.items() for word in ("--ro-bind", str(path), inside)]
        arguments += ["--bind", str(self._scratch), str(self._scratch), "--chdir", str(self._scratch)]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--"]

    def environment(self, usual: dict[str, str]) -> dict[str, str]:
        """Return what is left of the worker's usual environment: nothing that comes from the user's."""
        own = {"PATH": f"{self._python.path.parent}:/usr/bin:/bin", "HOME": str(self._scratch), "LANG": "C.UTF-8"}
        offline = {"HF_HUB_OFFLINE": "1"}  # Otherwise each download would be retried for a long time.
        return own | offline | {name: usual[name] for name in _KEPT_VARIABLES} | self._python.environment

    def exceeded_limit(self, processes: list[psutil.Process]) -> str | None:
        """Return which limit the sandbox's processes have passed, if any."""
        if len(processes) > MOST_PROCESSES:
            return f"it started more than {MOST_PROCESSES} processes"
        if sum(map(_own_bytes, processes)) > self._most_memory:
            return f"it held more than {size(self._most_memory)} of memory"
        for folder, most in ((self.folder, MOST_RECORDED_BYTES), (self._scratch, MOST_WRITTEN_BYTES)):
            sizes = [file_size for _, file_size in _plain_files(folder)]
            if sum(sizes) > most or len(sizes) > _MOST_FILES:
                return f"it wrote more than {size(most)} or {_MOST_FILES} files"
        return None

    def copy_out_records(self) -> None:
        """Copy the plain files in the ranks' folders to the launch's folder, as far as the limit allows."""
        left = MOST_RECORDED_BYTES
        for path, file_size in sorted(_plain_files(self.folder), key=lambda file: file[1]):
            relative = path.relative_to(self.folder)
            if relative.parts[1:] and relative.parts[0].startswith("rank-") and (left := left - file_size) >= 0:
                (self._launch_folder / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._launch_folder / relative)


def _own_bytes(process: psutil.Process) -> int:
    """Return a process's resident memory, without the libraries that all ranks share."""
    with suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def _plain_files(folder: Path) -> Iterator[tuple[Path, int]]:
    """Yield the path and the size of each regular file under a folder, without following any link."""
    with suppress(OSError):
        for entry in () if folder.is_symlink() else os.scandir(folder):
            if entry.is_dir(follow_symlinks=False):
                yield from _plain_files(Path(entry.path))
            elif entry.is_file(follow_symlinks=False):
                yield Path(entry.path), entry.stat(follow_symlinks=False).st_size
