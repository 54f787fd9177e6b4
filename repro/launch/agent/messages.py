"""What the host and an agent say to each other: lines of JSON, on the agent's standard input and output.

An image keeps the agent that it was built with, so a field may be added here only with a default. The worker
comes with the order, and is always the host's.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from repro.protocol.io import to_jsonable
from repro.protocol.records import Image
from repro.stack.interpreter import InstalledStack

MARK = "@repro "
"""Tells our lines from whatever else a container or a shell's start-up file prints."""
IMAGE_ID = "REPRO_IMAGE_ID"
"""The variable in which a container is told the id of its image."""
BEAT_SECONDS = 0.5


@dataclass(frozen=True)
class StartJob:
    job: str
    worker: dict[str, str]
    ranks_per_node: int
    addresses: list[str]
    """By node."""
    port: int
    variables: list[dict[str, str]]
    """By node."""
    stack_key: str | None
    python: str | None
    """Where there is no image."""
    isolated: bool
    kind: Literal["order"] = "order"


@dataclass(frozen=True)
class KeepAlive:
    """The host is alive. An agent that then hears nothing for `seconds` ends its ranks and itself."""

    seconds: float
    kind: Literal["wait"] = "wait"


@dataclass(frozen=True)
class Stop:
    stalled: bool
    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Shutdown:
    kind: Literal["leave"] = "leave"


@dataclass(frozen=True)
class Hello:
    port: int
    """A free one."""
    image: Image | None
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class StackInfo:
    installed: InstalledStack
    kind: Literal["found"] = "found"


@dataclass(frozen=True)
class Heartbeat:
    time: float
    working: bool
    code: int | None
    """That of the node's launcher, once it has exited."""
    kind: Literal["beat"] = "beat"


@dataclass(frozen=True)
class Chunk:
    path: str
    offset: int
    base64: str
    kind: Literal["chunk"] = "chunk"


@dataclass(frozen=True)
class Ended:
    """The node's ranks are gone and all their records are sent."""

    problem: str | None
    out_of_memory: bool
    """Its container's limit was hit."""
    oom_kills: int
    paused_ranks: list[int]
    kind: Literal["ended"] = "ended"


@dataclass(frozen=True)
class AgentExited:
    """From whatever started the agent."""

    code: int
    oom_kills: int
    kind: Literal["gone"] = "gone"


Message = StartJob | KeepAlive | Stop | Shutdown | Hello | StackInfo | Heartbeat | Chunk | Ended | AgentExited


def encode(message: Message) -> bytes:
    """It begins with a line break, in case the line before was cut short."""
    return f"\n{MARK}{json.dumps(to_jsonable(message))}\n".encode()


class Decoder:
    def __init__(self) -> None:
        self._rest = b""
        self._adapter: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])

    def feed(self, data: bytes) -> list[Message]:
        """A line that its writer's death cut short is dropped."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        messages = []
        for line in (each for each in lines if each.startswith(MARK.encode())):
            try:
                messages.append(self._adapter.validate_json(line[len(MARK) :]))
            except ValidationError:
                continue
        return messages
