"""What the cache holds, and removing it. Only names that we make are touched, whatever the folder has besides."""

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
from repro.utils.cache import Part, alone_in_cache, cache_part

_DIGEST = r"[0-9a-f]{16}"
_ENTRIES: dict[Part, str] = {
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
"""Not `launches`: its notes are what lets a later run remove the containers of one that was killed."""
_HALF_REMOVED = ".removed"


@dataclass(frozen=True)
class Usage:
    entries: int
    bytes: int
    """A file that several entries share counts once."""
    shared_bytes: int
    """Of those, what is linked from elsewhere too, and so stays on the disk."""


def entries_of(part: Part, idle_days: float = 0) -> list[Path]:
    folder, newest = cache_part(part), time.time() - idle_days * 86400
    named = re.compile(rf"({_ENTRIES[part]})({re.escape(_HALF_REMOVED)})?")
    found = [each for each in (sorted(folder.iterdir()) if folder.is_dir() else ()) if named.fullmatch(each.name)]
    return [each for each in found if not idle_days or each.lstat().st_mtime <= newest]


def usage_by_part() -> dict[Part, Usage]:
    return {part: usage_of(entries_of(part)) for part in _ENTRIES}


def usage_of(entries: list[Path]) -> Usage:
    sizes: dict[tuple[int, int], int] = {}
    links: dict[tuple[int, int], int] = {}
    for found in _files(entries):
        key = (found.st_dev, found.st_ino)
        sizes[key] = found.st_blocks * 512
        links[key] = links.get(key, 1 if stat.S_ISDIR(found.st_mode) else found.st_nlink) - 1
    return Usage(len(entries), sum(sizes.values()), sum(size for key, size in sizes.items() if links[key] > 0))


def _files(entries: Iterable[Path | os.DirEntry[str]]) -> Iterator[os.stat_result]:
    for entry in entries:
        with suppress(OSError):  # A run may be at work there.
            yield (found := entry.stat(follow_symlinks=False))
            if stat.S_ISDIR(found.st_mode):
                yield from _files(list(os.scandir(entry)))


def prune(idle_days: float, downloads: bool, progress: Progress) -> Usage:
    """Returns what it removed of the cache's own."""
    paths.cache_folder().mkdir(parents=True, exist_ok=True)
    with alone_in_cache():
        entries = [each for part in _ENTRIES for each in entries_of(part, idle_days)]
        if downloads and downloads_folder().is_dir():
            progress("Removing the stacks' packages from uv's cache")
            run_uv(["cache", "clean", *_locked_packages()], "clean uv's cache", progress)
        usage = usage_of(entries)
        for entry in entries:
            _remove(entry)
    return usage


def _locked_packages() -> list[str]:
    locks = [*paths.LOCKS.glob("*.txt"), *paths.CASES.glob("*.lock.txt"), *entries_of("locks")]
    locks += [each / "lock.txt" for each in entries_of("venvs")]
    texts = (each.read_text(encoding="utf-8", errors="replace") for each in locks if each.is_file())
    return sorted({name for text in texts for name in Lock(text).versions()})


def _remove(entry: Path) -> None:
    """Renamed first, so that an interruption leaves nothing that passes for whole."""
    if entry.is_dir() and not entry.is_symlink():
        gone = entry.with_name(entry.name.removesuffix(_HALF_REMOVED) + _HALF_REMOVED)
        if gone != entry:
            shutil.rmtree(gone, ignore_errors=True)
        shutil.rmtree(entry.rename(gone))
    else:
        entry.unlink(missing_ok=True)
    entry.with_name(f"{entry.name}.lock").unlink(missing_ok=True)
