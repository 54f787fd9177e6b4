"""The host's view of a launch's nodes: how a launcher controls them, and what each one has said so far."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from repro.launch.agent import messages
from repro.launch.base import LaunchRequest
from repro.stack.interpreter import InstalledStack

_FROZEN_SECONDS = 4.0
"""A longer gap between two heartbeats means that the node was frozen.

The gap is measured by the node's own clock, because a slow file system delays heartbeats but does not space them out.
"""


class NodeGroup(ABC):
    """The nodes of one launch, as a launcher provides them to `watch_nodes`.

    A subclass runs the agent, `repro node NUMBER`, on each node. It must send the agent's standard output to the file
    `stream(node)`, and its standard error to the file `log(node)`.
    """

    def __init__(self, request: LaunchRequest) -> None:
        self.request = request

    def stream(self, node: int) -> Path:
        """Return the file that receives an agent's standard output, which carries its messages."""
        return self.request.folder / f"node-{node}.stream"

    def log(self, node: int) -> Path:
        """Return the file that receives an agent's standard error."""
        return self.request.folder / f"node-{node}.log"

    @abstractmethod
    def start(self) -> None:
        """Start the agents, or ask a scheduler to. Raise `CannotRun` if that is refused."""

    def queued(self) -> str | None:
        """Return why the nodes are still queued, or None once they are not. Raise `CannotRun` if they never can run."""
        return None

    def image_id(self, node: int) -> str | None:
        """Return the id of a running node's image, unless there is none or the agent was told it and reports it."""
        return None

    @abstractmethod
    def name(self, node: int) -> str:
        """Return what reports call a node, such as `node 1 (gpu-b)`."""

    @abstractmethod
    def addresses(self) -> list[str]:
        """Return, for each node, the address at which the other nodes reach it."""

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Write to the standard input of every agent. This must never block, since a paused node reads nothing."""

    @abstractmethod
    def exit_of(self, node: int) -> messages.AgentExited | None:
        """Return how a node's agent exited, or None if it is not known to have."""

    def failed_start(self, node: int) -> messages.AgentExited | None:
        """Return how a node failed before its agent could run, if `exit_of` would not tell. It has not said `Hello`."""
        return None

    def diagnose(self, node: int) -> tuple[str, str] | None:
        """Return what failed and why, if Docker or the scheduler can explain the symptom that a node has shown."""
        return None

    @abstractmethod
    def close(self) -> list[str]:
        """Remove all that `start` made, even if it failed half way. Return a message for each thing that remains."""


@dataclass
class NodeState:
    """What the host has heard from one node."""

    number: int
    ranks: range
    stream: Path
    """The file that receives the messages of the node's agent."""
    hello: messages.Hello | None = None
    installed: InstalledStack | None = None
    """The stack that the agent found in its image. The watcher clears this once it has passed it on."""
    heartbeat: messages.Heartbeat | None = None
    ended: messages.RanksEnded | None = None
    exited: messages.AgentExited | None = None
    transfer_error: str | None = None
    """Why a chunk of the node's records was refused. No later chunk is written."""
    frozen_for: float = 0.0
    """The length in seconds of the node's latest freeze. The watcher clears this once it has allowed for it."""
    worked: bool = False
    """Whether any heartbeat has reported work since the watcher last cleared this."""
    clock_behind: float | None = None
    """The number of seconds to add to the node's clock to get the host's."""
    heard_at: float = field(default_factory=time.monotonic)
    """When the node's stream last grew."""
    _decoder: messages.MessageDecoder = field(default_factory=messages.MessageDecoder)
    _offset: int = 0

    @property
    def code(self) -> int | None:
        """The exit code of the node's worker process, or None while it runs."""
        return self.heartbeat.code if self.heartbeat else None

    @property
    def age(self) -> float:
        """The age in seconds of the latest news from the node. A Docker daemon or a file system may be delaying it."""
        if self.heartbeat is None:
            return time.monotonic() - self.heard_at
        return time.time() - self.heartbeat.time - (self.clock_behind or 0)

    @property
    def ran_out_of_memory(self) -> bool:
        """Whether the node's container hit its memory limit, according to the agent or to whatever started it."""
        return bool((self.ended and self.ended.out_of_memory) or (self.exited and self.exited.oom_kills))

    def read(self) -> None:
        """Read the node's new messages, and write the records among them to the launch's folder."""
        if not self.stream.exists():
            return
        with self.stream.open("rb") as file:  # Opening the file again makes NFS ask the server for new data.
            file.seek(self._offset)
            while data := file.read(1 << 22):
                self._offset += len(data)
                self.heard_at = time.monotonic()
                for message in self._decoder.feed(data):
                    self._handle(message)

    def _handle(self, message: messages.AgentMessage) -> None:
        match message:
            case messages.Hello():
                self.hello = message
            case messages.StackInfo():
                self.installed = message.installed
            case messages.Heartbeat():
                if self.heartbeat and message.time - self.heartbeat.time > _FROZEN_SECONDS:
                    self.frozen_for = message.time - self.heartbeat.time
                self.heartbeat, self.worked = message, self.worked or message.working
                # Each estimate is too large by the time that the heartbeat took to arrive, so the smallest is the best.
                behind = time.time() - message.time
                self.clock_behind = behind if self.clock_behind is None else min(self.clock_behind, behind)
            case messages.FileChunk() if not self.transfer_error:
                try:
                    messages.receive_chunk(message, self.stream.parent, self.ranks)
                except ValueError as error:
                    self.transfer_error = str(error)
            case messages.RanksEnded():
                self.ended = message
            case messages.AgentExited():
                self.exited = message
