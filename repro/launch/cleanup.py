"""Removes a launch's containers and network: at its end, or at a later run's start if the host or the engine died."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from repro.container.docker_client import LABEL, DockerDaemon
from repro.stack.lock import digest
from repro.utils.cache import cache_part, file_lock
from repro.utils.errors import CannotRun

_REMOVE_SECONDS = 15


def _notes(engine: DockerDaemon) -> Path:
    """A file for each launch that may have something on the engine. A living launch keeps its own locked."""
    return cache_part("launches") / digest(engine.address)


@contextmanager
def claim(engine: DockerDaemon, name: str) -> Iterator[None]:
    for note in _notes(engine).glob("*"):
        with suppress(OSError, CannotRun), note.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(engine, note.name)
    with file_lock(_notes(engine) / name, lambda: None):
        yield


def remove(engine: DockerDaemon, name: str) -> None:
    own, until = {"label": f"{LABEL}={name}"}, time.monotonic() + _REMOVE_SECONDS
    with engine.asked_to(f"remove the containers of {name}") as api:
        from docker.errors import APIError

        while containers := api.containers(all=True, filters=own):
            if time.monotonic() > until:
                raise CannotRun(f"could not remove the containers of {name}: the engine keeps them")
            for container in containers:
                with suppress(APIError):  # The engine is at it already.
                    api.remove_container(container["Id"], force=True)
            time.sleep(0.1)
        for network in api.networks(filters=own):
            api.remove_network(network["Id"])
    (_notes(engine) / name).unlink(missing_ok=True)
