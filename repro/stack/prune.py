"""Measures and prunes the cache, for `repro cache`.

Only entries with the names that `repro` gives are touched, because the user may keep other files in the folder.
"""

import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from repro.stack.lock import Lock
from repro.stack.uv import Progress, downloads_folder, run_uv
from repro.utils import paths
from repro.utils.cache import PrunablePart, alone_in_cache, cache_part

_DIGEST = r"[0-9a-f]{16}"
_ENTRIES: dict[PrunablePart, str] = {
    "venvs": rf"{_DIGEST}-(py3\.\d+|other)",
    "virtual-gpus": rf"{_DIGEST}|building-\w+",
    "probes": _DIGEST,
    "probe-cases": _DIGEST,
    "bundled-cases": _DIGEST,
    "wheels": r"local\.[0-9a-f]{11}x",
    "locks": rf"{_DIGEST}\.txt",
    "catalogues": r"litgpt-[\w.+!]+\.json",
    "builds": rf"{_DIGEST}|repro-context-\w+",
}
"""The pattern of the entries' names in each part that may be pruned."""
_HALF_REMOVED = ".removed"


@dataclass(frozen=True)
class DiskUsage:
    """The disk space that some entries of the cache take."""

    entries: int
    bytes: int
    """Their total size, in which a file that several entries share counts once."""
    shared_bytes: int
    """The part of the total that has hard links from elsewhere too, and so is not freed by pruning."""


def entries_of(part: PrunablePart, idle_days: float = 0) -> list[Path]:
    """Return the entries in a part of the cache, or only those that have been unused for `idle_days`."""
    folder, newest = cache_part(part), time.time() - idle_days * 86400
    pattern = re.compile(rf"({_ENTRIES[part]})({re.escape(_HALF_REMOVED)})?")
    entries = [entry for entry in sorted(folder.glob("*")) if pattern.fullmatch(entry.name)]
    return [entry for entry in entries if not idle_days or entry.lstat().st_mtime <= newest]


def usage_by_part() -> dict[PrunablePart, DiskUsage]:
    """Return the disk usage of every part of the cache that can be pruned."""
    return {part: usage_of(entries_of(part)) for part in _ENTRIES}


def usage_of(entries: list[Path]) -> DiskUsage:
    """Return the disk usage of files and folders, taking hard links into account."""
    sizes: dict[tuple[int, int], int] = {}
    outside_links: dict[tuple[int, int], int] = {}
    for status in _files(entries):
        key = (status.st_dev, status.st_ino)
        sizes[key] = status.st_blocks * 512
        outside_links[key] = outside_links.get(key, 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink) - 1
    shared_bytes = sum(size for key, size in sizes.items() if outside_links[key] > 0)
    return DiskUsage(len(entries), sum(sizes.values()), shared_bytes)


def _files(entries: Iterable[Path | os.DirEntry[str]]) -> Iterator[os.stat_result]:
    """Yield the status of the entries and of everything under them, without following symlinks."""
    for entry in entries:
        with suppress(OSError):  # A run may remove a file at any moment.
            yield (status := entry.stat(follow_symlinks=False))
            if stat.S_ISDIR(status.st_mode):
                yield from _files(list(os.scandir(entry)))


def prune(idle_days: float, downloads: bool, progress: Progress) -> DiskUsage:
    """Remove the entries that have been unused for `idle_days`, and return the space that they took.

    With `downloads`, the stacks' packages are removed from uv's cache too. The result does not count those.
    """
    paths.cache_folder().mkdir(parents=True, exist_ok=True)
    with alone_in_cache():
        entries = [entry for part in _ENTRIES for entry in entries_of(part, idle_days)]
        if downloads and downloads_folder().is_dir():
            progress("Removing the stacks' packages from uv's cache")
            run_uv(["cache", "clean", *_locked_packages()], "clean uv's cache", progress)
        usage = usage_of(entries)
        for entry in entries:
            _remove(entry)
    return usage


def _locked_packages() -> list[str]:
    """Return the name of every package in a shipped or cached lock."""
    locks = [*paths.LOCKS.glob("*.txt"), *paths.CASES.glob("*.lock.txt"), *entries_of("locks")]
    locks += [venv / "lock.txt" for venv in entries_of("venvs")]
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in locks if path.is_file())
    return sorted({name for text in texts for name in Lock(text).versions()})


def _remove(entry: Path) -> None:
    """Remove an entry and its lock file. A folder is renamed first, so that a half-removed one is never used."""
    if entry.is_dir() and not entry.is_symlink():
        gone = entry.with_name(entry.name.removesuffix(_HALF_REMOVED) + _HALF_REMOVED)
        if gone != entry:
            shutil.rmtree(gone, ignore_errors=True)
        shutil.rmtree(entry.rename(gone))
    else:
        entry.unlink(missing_ok=True)
    entry.with_name(f"{entry.name}.lock").unlink(missing_ok=True)
