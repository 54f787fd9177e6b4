"""A node's view of the network."""

import socket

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
