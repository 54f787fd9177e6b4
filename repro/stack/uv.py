"""Runs the uv that was installed with this package, with the user's package index, and explains its failures."""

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
from repro.utils.errors import CACHE_DISK_FULL, CannotRun

Progress = Callable[[str], None]
"""A callback that shows the user one line about slow work."""

INDEX_UNREACHABLE = "the package index cannot be reached; check the network, and pip's index-url or UV_DEFAULT_INDEX"
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_UNREACHABLE = re.compile(r"error sending request|dns error|tcp connect error|operation timed out|status server error")


class UvFailed(CannotRun):
    """uv could not do what was asked, through no fault of the machine. Its own explanation follows the first line."""


def run_uv(arguments: Sequence[str | Path], doing: str, progress: Progress, keep_open: Sequence[int] = ()) -> None:
    """Run uv, passing its download and install lines to `progress`, and raise `CannotRun` if it fails.

    `doing` completes the sentence "could not ...". uv inherits the file descriptors `keep_open`, so a lock on one of
    them is held for as long as uv runs, even if this process is killed.
    """
    lines = []
    # uv runs in an empty folder, so that the pyproject.toml of the user's project does not affect the stack.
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
    """Return the error for uv's output.

    A full disk or an unreachable index is not a `UvFailed`, so that no caller tries other versions because of it.
    """
    output_text = " ".join(" ".join(lines).replace("│", " ").split())
    if _DISK_FULL.search(output_text):
        return CannotRun(f"could not {doing}: {CACHE_DISK_FULL}. uv says: {output_text[-400:]}")
    if _UNREACHABLE.search(output_text):
        return CannotRun(f"could not {doing}: {INDEX_UNREACHABLE}. uv says: {output_text[-400:]}")
    return UvFailed("\n".join([f"could not {doing}:", *lines[-12:]]))


def downloads_folder() -> Path:
    """Return uv's own cache, which the user's other projects share. Our environments are hard links into it."""
    command = [_program(), "--color=never", "cache", "dir"]
    result = subprocess.run(command, cwd="/", env=_environment(), capture_output=True)
    if result.returncode:
        raise CannotRun(f"could not find uv's cache: {result.stderr.decode(errors='replace').strip()}")
    return Path(os.fsdecode(result.stdout).rstrip("\n"))


def _program() -> str:
    try:
        from uv import find_uv_bin
    except ImportError:  # Images, and `runtime: current`, do without it.
        raise CannotRun("the Python package uv is not installed here") from None
    return find_uv_bin()


def uv_compile(
    packages: list[str], python: str, name: str, keep: str, options: Sequence[str], doing: str, progress: Progress
) -> str:
    """Resolve packages for `python` and all later versions, and return the text of the lock.

    uv chooses the format from the file's `name`. It keeps the versions in the earlier lock `keep` wherever they fit.
    """
    with tempfile.TemporaryDirectory(prefix="repro-lock-") as folder:
        source, output = Path(folder, "requirements.in"), Path(folder, name)
        source.write_text("\n".join(packages), encoding="utf-8")
        if keep:  # uv prefers the versions that its output file already has.
            output.write_text(keep, encoding="utf-8")
        common = ["--universal", f"--python-version={python}", "--no-header", "--no-python-downloads"]
        links = links_for(" ".join(packages))
        run_uv(["pip", "compile", source, "-o", output, *common, *options, *links], doing, progress)
        return output.read_text(encoding="utf-8")


def local_wheels(mark: str) -> Path:
    """Return the cache's folder for the local wheel whose version ends in `mark`."""
    return used(held_part("wheels") / mark)


def links_for(requirements: str) -> list[str]:
    """Return the options that let uv find the local wheels that the requirements pin.

    Each wheel has a folder of its own, so that uv cannot choose a local wheel in place of a published release.
    """
    folders = {pin: local_wheels(mark) for pin, mark in re.findall(r"(\S+==\S+?(local\.[0-9a-f]{11}x))", requirements)}
    if pin := next((pin for pin, folder in folders.items() if not folder.is_dir()), None):
        raise CannotRun(f"{pin} was never published, and is not in this machine's cache; pin its checkout or wheel")
    return [f"--find-links={folder}" for folder in folders.values()]


def _environment() -> dict[str, str]:
    """Return the environment for uv, in which pip's index is the default unless uv's variables name one."""
    if not os.environ.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} and (index := _pip_index()):
        return {**os.environ, "UV_DEFAULT_INDEX": index}
    return dict(os.environ)


def _pip_index() -> str | None:
    """Return the index that pip is set to use, if any. uv itself reads none of pip's settings."""
    settings = configparser.RawConfigParser(strict=False)
    folders = [Path("/etc"), Path("/etc/xdg/pip"), Path.home() / ".pip", platformdirs.user_config_path("pip")]
    files = [str(folder / "pip.conf") for folder in [*folders, Path(sys.prefix)]]
    try:
        settings.read([*files, os.environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise CannotRun(f"could not read pip's settings: {error}") from None
    return os.environ.get("PIP_INDEX_URL") or settings.get("global", "index-url", fallback=None)
