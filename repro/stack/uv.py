"""Runs the uv that was installed with this package."""

import configparser
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from repro.utils.cache import held_part, used
from repro.utils.errors import DISK_FULL, CannotRun

Progress = Callable[[str], None]

_INDEX_SETTINGS = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_UNREACHABLE = re.compile(r"error sending request|dns error|tcp connect error|operation timed out|status server error")


class UvFailed(CannotRun):
    """uv's own explanation follows the first line."""


def run_uv(arguments: Sequence[str | Path], doing: str, progress: Progress, keep_open: Sequence[int] = ()) -> None:
    """`doing` completes "could not ...". uv inherits the file descriptors `keep_open`, and any lock on them."""
    lines = []
    # Outside the user's project, so that its pyproject.toml has no say in the stack.
    with (
        tempfile.TemporaryDirectory(prefix="repro-uv-") as folder,
        subprocess.Popen(
            [_program(), "--color=never", *arguments],
            cwd=folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            pass_fds=keep_open,
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                lines.append(line.rstrip())
                if line.startswith(("Downloading", "Prepared", "Installed")):
                    progress(line.strip())
        except BaseException:
            process.kill()
            process.wait()
            raise
    if process.returncode:
        raise _failure(doing, lines)


def _failure(doing: str, lines: list[str]) -> CannotRun:
    """What is the machine's fault is no `UvFailed`, so that nobody tries other versions because of it."""
    said = " ".join(" ".join(lines).replace("│", " ").split())
    if _DISK_FULL.search(said):
        return CannotRun(f"could not {doing}: {DISK_FULL}. uv says: {said[-400:]}")
    if _UNREACHABLE.search(said):
        advice = "check the network, and pip's index-url or UV_DEFAULT_INDEX"
        return CannotRun(f"could not {doing}: the package index cannot be reached; {advice}. uv says: {said[-400:]}")
    return UvFailed("\n".join([f"could not {doing}:", *lines[-12:]]))


def downloads_folder() -> Path:
    """uv's own cache, which the user's other projects share. Our environments are hard links into it."""
    asked = subprocess.run(
        [_program(), "--color=never", "cache", "dir"], cwd="/", env=_environment(), capture_output=True
    )
    if asked.returncode:
        raise CannotRun(f"could not find uv's cache: {asked.stderr.decode(errors='replace').strip()}")
    return Path(os.fsdecode(asked.stdout).rstrip("\n"))


def _program() -> str:
    try:
        from uv import find_uv_bin
    except ImportError:  # Images, and `runtime: current`, do without it.
        raise CannotRun("the Python package uv is not installed here") from None
    return find_uv_bin()


def uv_compile(
    packages: list[str], python: str, name: str, keep: str, options: Sequence[str], doing: str, progress: Progress
) -> str:
    """The text of the lock that uv writes to a file called `name`, for that Python and later ones."""
    with tempfile.TemporaryDirectory(prefix="repro-lock-") as folder:
        source, output = Path(folder, "requirements.in"), Path(folder, name)
        source.write_text("\n".join(packages), encoding="utf-8")
        if keep:  # uv prefers the versions that its output file already has.
            output.write_text(keep, encoding="utf-8")
        common = ["--universal", f"--python-version={python}", "--no-header", "--no-python-downloads"]
        run_uv(
            ["pip", "compile", source, "-o", output, *common, *options, *links_for(" ".join(packages))], doing, progress
        )
        return output.read_text(encoding="utf-8")


def local_wheels(mark: str) -> Path:
    return used(held_part("wheels") / mark)


def links_for(requirements: str) -> list[str]:
    """The options that let uv find unpublished wheels. Each has a folder to itself, lest it stand in for a release."""
    folders = {pin: local_wheels(mark) for pin, mark in re.findall(r"(\S+==\S+?(local\.[0-9a-f]{11}x))", requirements)}
    for pin in (pin for pin, folder in folders.items() if not folder.is_dir()):
        raise CannotRun(f"{pin} was never published, and is not in this machine's cache; pin its checkout or wheel")
    return [f"--find-links={each}" for each in folders.values()]


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    if not any(name in environment for name in _INDEX_SETTINGS) and (index := _pip_index()):
        environment["UV_DEFAULT_INDEX"] = index
    return environment


def _pip_index() -> str | None:
    """The mirror that pip is set to use. uv reads none of pip's settings."""
    settings = configparser.RawConfigParser(strict=False)
    folders = [Path("/etc"), Path("/etc/xdg/pip"), Path.home() / ".pip", platformdirs.user_config_path("pip")]
    files = [str(folder / "pip.conf") for folder in [*folders, Path(sys.prefix)]]
    try:
        settings.read([*files, os.environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise CannotRun(f"could not read pip's settings: {error}") from None
    return os.environ.get("PIP_INDEX_URL") or settings.get("global", "index-url", fallback=None)
