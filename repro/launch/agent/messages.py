"""Everything that travels between the host and an agent: lines of JSON on the agent's standard input and output.

The agent says `Hello`, and the host answers with `StartJob`. While the ranks run, the agent sends a `Heartbeat` twice a
second and their records as `FileChunk`s, and the host sends `KeepAlive`. Then the host sends `StopRanks`, the agent
answers with `RanksEnded`, and `Shutdown` lets it exit. Since the records travel this way, a container needs no mount,
and the files belong to the host's user.

An image keeps the agent that it was built with. So the fields and the `kind` strings must never change, and a new
field needs a default. The worker's source comes with `StartJob`, and is therefore always the host's.
"""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from repro.protocol import records
from repro.protocol.io import to_jsonable
from repro.stack.interpreter import InstalledStack

MARK = "@repro "
"""The prefix that tells a message from whatever else a container or a shell's start-up file prints."""
IMAGE_ID = "REPRO_IMAGE_ID"
"""The environment variable that tells a container the id of its image."""
HEARTBEAT_SECONDS = 0.5
_CHUNK_BYTES = 1 << 18
_APPEND_ONLY_SUFFIXES = (".jsonl", ".log", ".txt")


@dataclass(frozen=True)
class StartJob:
    """The host tells every agent to start its ranks."""

    job: str
    """The text of `job.json`. The agent does not parse it, so an old agent can run a newer host's job."""
    worker: dict[str, str]
    """The worker's source files, by path."""
    ranks_per_node: int
    addresses: list[str]
    """The address of each node."""
    port: int
    """The port of the rendezvous on node 0."""
    variables: list[dict[str, str]]
    """The environment variables of each node's ranks."""
    stack_key: str | None
    """The key of the stack to use in the agent's image, if the ranks run in containers."""
    python: str | None
    """The path of the interpreter to use, if they do not."""
    isolated: bool
    """Whether the user's own Python path is kept away from that interpreter."""
    kind: Literal["order"] = "order"


@dataclass(frozen=True)
class KeepAlive:
    """The host says that it is alive. An agent that then hears nothing for `seconds` ends its ranks and itself."""

    seconds: float
    kind: Literal["wait"] = "wait"


@dataclass(frozen=True)
class StopRanks:
    """The host tells every agent to end its ranks. If they have `stalled`, the agent first collects their stacks."""

    stalled: bool
    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Shutdown:
    """The host tells every agent to exit."""

    kind: Literal["leave"] = "leave"


@dataclass(frozen=True)
class Hello:
    """An agent says that it has started."""

    port: int
    """A port that is free on the node. That of node 0 is used for the rendezvous."""
    image: records.Image | None
    """The image in which the agent runs, if any."""
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class StackInfo:
    """An agent describes the stack that it found in its image."""

    installed: InstalledStack
    kind: Literal["found"] = "found"


@dataclass(frozen=True)
class Heartbeat:
    """An agent says that it is alive, and what its ranks are doing."""

    time: float
    """The time by the node's own clock."""
    working: bool
    """Whether any of its ranks has been working since the last heartbeat."""
    code: int | None
    """The exit code of the node's worker process, once that has exited."""
    kind: Literal["beat"] = "beat"


@dataclass(frozen=True)
class FileChunk:
    """An agent sends a part of one of its records. A chunk at offset 0 replaces the file."""

    path: str
    """The path of the file within the launch's folder."""
    offset: int
    base64: str
    kind: Literal["chunk"] = "chunk"


@dataclass(frozen=True)
class RanksEnded:
    """An agent says that its ranks are gone, and that all their records have been sent."""

    problem: str | None
    """A fault of the node or the network, if the agent noticed one."""
    out_of_memory: bool
    """Whether the node's container hit its memory limit."""
    oom_kills: int
    """How many processes the node's kernel killed for lack of memory meanwhile."""
    paused_ranks: list[int]
    """The ranks that turned out to be paused after a stall."""
    kind: Literal["ended"] = "ended"


@dataclass(frozen=True)
class AgentExited:
    """Whatever started an agent, such as a batch script, says that the agent has exited."""

    code: int
    oom_kills: int
    """How many times the agent's container ran out of memory."""
    kind: Literal["gone"] = "gone"


Instruction = StartJob | StopRanks | Shutdown
AgentMessage = Instruction | KeepAlive | Hello | StackInfo | Heartbeat | FileChunk | RanksEnded | AgentExited


def encode(message: AgentMessage) -> bytes:
    """Return a message as a line. It also begins with a line break, in case the line before it was cut short."""
    return f"\n{MARK}{json.dumps(to_jsonable(message))}\n".encode()


class MessageDecoder:
    """Turns a stream of bytes, which may arrive in slices of any size, back into messages."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._adapter: TypeAdapter[AgentMessage] = TypeAdapter(Annotated[AgentMessage, Field(discriminator="kind")])

    def feed(self, data: bytes) -> Iterator[AgentMessage]:
        """Yield the messages that `data` completes. Drop other output, and lines that a writer's death cut short."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(MARK.encode()):
                with suppress(ValidationError):
                    yield self._adapter.validate_json(line[len(MARK) :])


class FileSender:
    """Turns the changes in a node's folder of records into chunks, which `receive_chunk` applies on the host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[Path, tuple[int, int]] = {}
        """The size and the modification time that each file had when it was last sent."""

    def changes(self) -> Iterator[FileChunk]:
        """Yield what has been written since the last call.

        The oldest file goes first, so that the summary that marks a pass as complete arrives after the pass's records.
        """
        paths = [self._folder / records.LAUNCH_LOG, *self._folder.glob("rank-*/**/*")]
        stats = {path: path.stat() for path in paths if not path.name.startswith(".") and path.is_file()}
        for path in sorted(stats, key=lambda path: (stats[path].st_mtime_ns, path.name == records.SUMMARY)):
            size, modified = stats[path].st_size, stats[path].st_mtime_ns
            sent_size, sent_modified = self._sent.get(path, (0, 0))
            if (sent_size, sent_modified) == (size, modified):
                continue
            start = sent_size if path.suffix in _APPEND_ONLY_SUFFIXES and sent_size <= size else 0
            with path.open("rb") as file:
                file.seek(start)
                for offset in range(start, max(size, 1), _CHUNK_BYTES):  # An empty file takes one empty chunk.
                    data = file.read(min(_CHUNK_BYTES, size - offset))
                    yield FileChunk(str(path.relative_to(self._folder)), offset, base64.b64encode(data).decode())
            self._sent[path] = (size, modified)


def receive_chunk(chunk: FileChunk, folder: Path, ranks: range) -> None:
    """Write a chunk from the node that runs `ranks` into the launch's folder on the host.

    A node may only write to the folders of its own ranks, and append to the launch's log. Any other path raises
    `ValueError`, and so does a chunk that would leave a gap in its file.
    """
    data = base64.b64decode(chunk.base64)
    if chunk.path == records.LAUNCH_LOG:
        with (folder / records.LAUNCH_LOG).open("ab") as log:
            log.write(data)
        return
    match = re.fullmatch(r"rank-(\d+)(/[^./\0][^/\0]*)+", chunk.path)
    if not match or int(match[1]) not in ranks:
        raise ValueError(f"it sent {chunk.path!r:.80}, which is not one of its records")
    path = folder / chunk.path
    path.parent.mkdir(parents=True, exist_ok=True)
    if chunk.offset not in (0, path.stat().st_size if path.exists() else 0):
        raise ValueError(f"a part of {chunk.path} was lost on the way")
    with path.open("ab" if chunk.offset else "wb") as file:
        file.write(data)
