"""The folders of the cache, and the file locks that let several runs share it.

Every run holds a shared lock on the whole cache, which keeps `repro cache prune` from removing what it uses.
`file_lock` lets one process at a time create an entry that others need too.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Literal

from repro.utils.errors import CannotRun
from repro.utils.paths import cache_folder

PrunablePart = Literal[
    "venvs", "locks", "catalogues", "wheels", "virtual-gpus", "probes", "probe-cases", "bundled-cases", "builds"
]
"""The name of a subfolder of the cache that `repro cache prune` empties."""
CachePart = PrunablePart | Literal["launches"]
"""The name of any subfolder. `launches` is never pruned, since later runs need it to clean up after a killed one."""
_IN_USE = "in-use.lock"


def cache_part(part: CachePart) -> Path:
    """Return a subfolder of the cache for reading. It may not exist."""
    return cache_folder() / part


def held_part(part: CachePart) -> Path:
    """Create a subfolder of the cache and return it. Nothing can be pruned from then until this process ends."""
    _hold(cache_folder())
    cache_part(part).mkdir(exist_ok=True)
    return cache_part(part)


def used(entry: Path) -> Path:
    """Mark an entry as used now and return it. `repro cache prune --older-than` goes by that time."""
    with suppress(OSError):
        os.utime(entry)
    return entry


@cache
def _hold(folder: Path) -> IO[str]:
    """Take the shared lock on the cache. `@cache` keeps the file open, and so the lock held, until the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / _IN_USE).open("a+")
    except OSError as error:
        raise CannotRun(f"the cache {folder} cannot be written: {error.strerror}; set REPRO_CACHE_DIR") from None
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


@contextmanager
def alone_in_cache() -> Iterator[None]:
    """Lock the whole cache for pruning. Raise `CannotRun` if a run is using it."""
    with (cache_folder() / _IN_USE).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotRun("a run is using the cache, so nothing was removed; try again once it has ended") from None
        yield


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold an exclusive lock on a file, calling `on_wait` first if another process has it.

    The block gets the file descriptor. A child process that inherits it keeps the lock even if this process dies.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
