"""What a launcher provides to have its nodes watched.

What the host has heard from one node.
"""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from repro.launch.agent import messages
from repro.launch.agent.file_sync import receive
from repro.launch.agent.messages import AgentExited
from repro.launch.base import LaunchRequest
from repro.stack.interpreter import InstalledStack


class NodeGroup(ABC):
    """An agent on each node. Its standard output goes to `stream(node)`, and its standard error to `log(node)`."""

    def __init__(self, request: LaunchRequest) -> None:
        self.request = request

    def stream(self, node: int) -> Path:
        return self.request.folder / f"node-{node}.stream"

    def log(self, node: int) -> Path:
        return self.request.folder / f"node-{node}.log"

    @abstractmethod
    def start(self) -> None:
        """Raises CannotRun if they are refused."""

    def queued(self) -> str | None:
        """What they are waiting for, until they have their machines. Raises CannotRun if that will never come."""
        return None

    def image_id(self, node: int) -> str | None:
        """Of a node that is running, where the agent has not been told it."""
        return None

    @abstractmethod
    def name(self, node: int) -> str: ...

    @abstractmethod
    def addresses(self) -> list[str]:
        """Where they reach each other."""

    @abstractmethod
    def send(self, data: bytes) -> None:
        """To every agent's standard input. Never waits for one."""

    @abstractmethod
    def gone(self, node: int) -> AgentExited | None:
        """How the agent ended, if it has."""

    @abstractmethod
    def diagnose(self, node: int) -> tuple[str, str] | None:
        """Who is lost and why, where the engine or the scheduler knows better than the symptom on `node`."""

    @abstractmethod
    def close(self) -> list[str]:
        """Remove all that `start` made, however far it came. Returns what could not be removed."""


_FROZEN_SECONDS = 4.0
"""Between two beats, by the node's own clock: a slow file system delays beats, but does not space them out."""


@dataclass
class NodeState:
    number: int
    ranks: range
    stream: Path
    hello: messages.Hello | None = None
    installed: InstalledStack | None = None
    beat: messages.Heartbeat | None = None
    ended: messages.Ended | None = None
    gone: messages.AgentExited | None = None
    garbled: str | None = None
    frozen_for: float = 0.0
    """The length of its latest absence, until the watcher clears it."""
    worked: bool = False
    """In any beat, until the watcher clears it."""
    clock_behind: float | None = None
    heard: float = field(default_factory=time.monotonic)
    _decoder: messages.Decoder = field(default_factory=messages.Decoder)
    _read: int = 0

    @property
    def code(self) -> int | None:
        return self.beat.code if self.beat else None

    @property
    def age(self) -> float:
        """How old our knowledge of the node is. An engine or a file system may be holding its beats back."""
        return time.time() - self.beat.time - (self.clock_behind or 0) if self.beat else time.monotonic() - self.heard

    def read(self) -> None:
        if not self.stream.exists():
            return
        with self.stream.open("rb") as file:  # Opened anew, which makes NFS look at the server.
            file.seek(self._read)
            while data := file.read(1 << 22):
                self._read += len(data)
                self.heard = time.monotonic()
                for message in self._decoder.feed(data):
                    self._take(message)

    def _take(self, message: messages.Message) -> None:
        match message:
            case messages.Hello():
                self.hello = message
            case messages.StackInfo():
                self.installed = message.installed
            case messages.Heartbeat():
                if self.beat and message.time - self.beat.time > _FROZEN_SECONDS:
                    self.frozen_for = message.time - self.beat.time
                behind = time.time() - message.time  # Too large by the delay, so the least is the best.
                self.beat, self.worked = message, self.worked or message.working
                self.clock_behind = behind if self.clock_behind is None else min(self.clock_behind, behind)
            case messages.Chunk() if not self.garbled:
                try:
                    receive(message, self.stream.parent, self.ranks)
                except ValueError as error:
                    self.garbled = str(error)
            case messages.Ended():
                self.ended = message
            case messages.AgentExited():
                self.gone = message
