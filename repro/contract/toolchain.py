"""The programs that build the virtual GPU. The host looks for them before a run, and the worker before a build."""

from __future__ import annotations

import os
import platform
import shutil
import sys

CACHE_VARIABLE = "REPRO_VIRTUAL_GPU_CACHE"
"""Names the folder in which the worker keeps what it builds. Without it, each launch builds its own."""

_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install build-essential",
    "dnf": "sudo dnf install gcc gcc-c++ binutils",
    "zypper": "sudo zypper install gcc gcc-c++ binutils",
    "pacman": "sudo pacman -S base-devel",
}


def c_compiler() -> str | None:
    """Return the C compiler that Triton would choose too."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def missing_toolchain() -> str | None:
    """Return why this machine cannot build the virtual GPU, with the command that mends it, or None if it can."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the virtual GPU needs Linux on x86-64, which the CUDA builds of torch are for; use `runtime: docker`"
    if c_compiler() is None and os.environ.get("CC"):
        return f"the virtual GPU needs a C compiler, and CC names {os.environ['CC']}, which is not one; run `unset CC`"
    missing = "a C compiler" if c_compiler() is None else None if shutil.which("nm") else "the program nm"
    if missing is None:
        return None
    manager = next(filter(shutil.which, _INSTALL_COMMANDS), "apt-get")
    return f"the virtual GPU needs {missing}, and none was found; run `{_INSTALL_COMMANDS[manager]}`"
