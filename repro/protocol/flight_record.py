"""What a rank keeps of a dump of torch's flight recorder, which lists the last collectives that the rank began.

The dump itself is a pickle, which the host never opens, since a run folder may come from a stranger.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

DUMP_PREFIX = "nccl_trace_rank_"
"""The start of the name of torch's own dump, which ends in the rank."""
FLIGHT_RECORD = "flight-record-{}.json"
"""Holds the `FlightRecord` of one rank. A process that spawns ranks has a file for each in its folder."""
DUMP_MARKER = ".dumping-{}"
"""Exists in a rank's folder while the process with that id writes its flight record."""

_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
"""The collectives whose input must have one size and dtype on all ranks."""
_PLUMBING = re.compile(r"/torch/|/repro/worker/(virtual_gpu|script|operators)|^<")


@dataclass(frozen=True)
class RecordedCollective:
    """One entry of the flight recorder."""

    group: str
    """The name of the process group, which is the same on all its ranks."""
    number: int
    """Its place among the collectives of that group, from 1."""
    name: str
    size: str
    """The number of elements and their dtype, if those must be equal on all ranks. Otherwise it is empty."""
    line: str
    """The innermost line outside torch that led to it, as `FILE:LINE`, or empty if autograd's own thread began it."""
    is_finished: bool
    is_point_to_point: bool
    earlier_sends: int = 0
    """How many sends and receives the group had had by then, including those that the recorder no longer has."""


@dataclass(frozen=True)
class FlightRecord:
    """The collectives of one rank, and where its main thread stood when they were dumped."""

    rank: int
    groups: dict[str, list[int]]
    """The global ranks of each process group."""
    collectives: list[RecordedCollective]
    is_whole: bool
    """Whether the recorder still had the rank's first collective."""
    line: str = ""
    """The innermost line outside torch that the main thread was at, as `FILE:LINE`."""
    source: str = ""
    """The text of the innermost line that it was at, whether in torch or not."""
    backend: str = ""
    """Whose recorder it is from, `nccl` or `gloo`. The two number a group's collectives separately."""

    @classmethod
    def from_dump(cls, rank: int, dump: dict[str, Any]) -> FlightRecord:
        """Convert an unpickled dump. That of gloo does not list the ranks of its groups."""
        entries = dump.get("entries", [])
        groups = {name: json.loads(group["ranks"]) for name, group in dump.get("pg_config", {}).items()}
        is_whole = not entries or entries[0]["record_id"] == 0
        backend = entries[0]["profiling_name"].partition(":")[0] if entries else ""
        return cls(rank, groups, list(map(_collective_of, entries)), is_whole, backend=backend)


def line_outside_torch(frames: list[tuple[str, int]]) -> str:
    """Return the first of the files and lines that is neither torch's nor a stand-in's, as `FILE:LINE`."""
    places = (f"{PurePosixPath(file).name}:{line}" for file, line in frames if not _PLUMBING.search(file))
    return next(places, "")


def _collective_of(entry: dict[str, Any]) -> RecordedCollective:
    name, size = entry["profiling_name"].partition(":")[2], ""
    if name in _EQUAL_SIZES and entry["input_sizes"]:
        size = f"{math.prod(entry['input_sizes'][0])} {entry['input_dtypes'][0]}"
    return RecordedCollective(
        group=entry["process_group"][0],
        number=entry["collective_seq_id"],
        name=name.lstrip("_"),
        size=size,
        line=line_outside_torch([(frame["filename"], frame["line"]) for frame in entry.get("frames", [])]),
        is_finished=entry["retired"] or entry["state"] == "completed",
        is_point_to_point=entry["is_p2p"],
        earlier_sends=entry["p2p_seq_id"],
    )
