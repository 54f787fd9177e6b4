"""The cache's parts, and the lock that keeps them from being pruned under a run.

Lets one process at a time make something that others need too.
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

Part = Literal[
    "venvs",
    "locks",
    "catalogues",
    "wheels",
    "virtual-gpus",
    "probes",
    "probe-cases",
    "bundled-cases",
    "builds",
    "launches",
]
_IN_USE = "in-use.lock"


def cache_part(part: Part) -> Path:
    """It may not exist yet."""
    return cache_folder() / part


def held_part(part: Part) -> Path:
    """It exists, and nothing is pruned until this process ends."""
    _hold(cache_folder())
    cache_part(part).mkdir(exist_ok=True)
    return cache_part(part)


def used(entry: Path) -> Path:
    """`repro cache prune --older-than` goes by an entry's time."""
    with suppress(OSError):
        os.utime(entry)
    return entry


@cache
def _hold(folder: Path) -> IO[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / _IN_USE).open("a+")
    except OSError as error:
        raise CannotRun(f"the cache {folder} cannot be written: {error.strerror}; set REPRO_CACHE_DIR") from None
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


@contextmanager
def alone_in_cache() -> Iterator[None]:
    with (cache_folder() / _IN_USE).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotRun("a run is using the cache, so nothing was removed; try again once it has ended") from None
        yield


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold a lock whose descriptor a child can inherit, so that it is still held if we die and the child lives on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
