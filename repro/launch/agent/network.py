"""A node's view of the network."""

import os
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from repro.launch.ranks import LOOPBACK

_ANSWER_SECONDS = 4


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def interface_towards(address: str) -> str:
    """Left to itself gloo binds to the host's name, which is often a loopback address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # This chooses a route, and sends nothing.
        own = probe.getsockname()[0]
    cards = psutil.net_if_addrs().items()
    return next((name for name, entries in cards if any(each.address == own for each in entries)), LOOPBACK)


def unreachable(address: str, port: int) -> str | None:
    """Why the machine at `address` cannot be reached. A refusal is an answer."""
    try:
        socket.create_connection((address, port), _ANSWER_SECONDS).close()
    except ConnectionRefusedError:
        return None
    except OSError as error:
        return error.strerror or str(error)
    return None


def unanswered(processes: Iterable[psutil.Process]) -> list[str]:
    """The addresses to which the kernel is sending these processes' data again and again.

    A peer that only hangs still acknowledges what it gets, so this tells a broken path from a hang. It goes on
    telling it after the path has healed, for as long as TCP's pause before the next attempt holds the ranks up.
    """
    own, found = set(), []
    for process in processes:
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(OSError):
                own.add(os.fspath(descriptor.readlink()))
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        for row in map(str.split, table.read_text().splitlines()[1:] if table.exists() else []):
            if f"socket:[{row[9]}]" in own and int(row[6], 16) > 1:
                found.append(_address(row[2].partition(":")[0]))
    return found


def _address(words: str) -> str:
    packed = b"".join(int(words[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(words), 8))
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed).removeprefix("::ffff:")
