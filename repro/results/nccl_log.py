"""Reads from NCCL's log which network it chose, since it falls back from InfiniBand to TCP without an error."""

import re
from dataclasses import dataclass
from pathlib import Path

from repro.protocol import records
from repro.utils.text import listing

_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_DEVICES = re.compile(r"NCCL INFO NET/(\w+) : Using (\[.+)")


@dataclass(frozen=True)
class NcclNetwork:
    """The transport with which NCCL on one node reaches the other nodes."""

    name: str
    """NCCL's name for it, such as `IB`, `Socket` or that of a plugin."""
    devices: tuple[str, ...]
    """The adapters or the network interfaces, if the log names them."""

    @property
    def is_tcp(self) -> bool:
        """Whether it is plain sockets, which are several times slower than InfiniBand or RoCE."""
        return self.name == "Socket"

    def __str__(self) -> str:
        name = "TCP sockets" if self.is_tcp else f"the network {self.name}"
        return f"{name} on {listing(self.devices)}" if self.devices else name


def network_of(rank_folder: Path) -> NcclNetwork | None:
    """Return the network that a rank's NCCL logged. If the user set NCCL_DEBUG, the log is in the rank's output."""
    for path in filter(Path.is_file, (rank_folder / records.NCCL_LOG, rank_folder / records.OUTPUT)):
        with path.open(encoding="utf-8", errors="replace") as file:
            devices: dict[str, list[str]] = {}
            for line in file:
                if listed := _DEVICES.search(line):
                    devices[listed[1]] = re.findall(r"\[\d+\]([\w.-]+)", listed[2])
                if chosen := _NETWORK.search(line):
                    name = chosen[1].strip()
                    return NcclNetwork(name, tuple(devices.get("IB" if name.startswith("IB") else name, ())))
    return None
