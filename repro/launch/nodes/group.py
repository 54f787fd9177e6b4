"""What a launcher provides to have its nodes watched."""

from abc import ABC, abstractmethod
from pathlib import Path

from repro.launch.nodes.protocol import Gone
from repro.launch.request import Request


class NodeGroup(ABC):
    """An agent on each node. Its standard output goes to `stream(node)`, and its standard error to `log(node)`."""

    def __init__(self, request: Request) -> None:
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
    def gone(self, node: int) -> Gone | None:
        """How the agent ended, if it has."""

    @abstractmethod
    def diagnose(self, node: int) -> tuple[str, str] | None:
        """Who is lost and why, where the engine or the scheduler knows better than the symptom on `node`."""

    @abstractmethod
    def close(self) -> list[str]:
        """Remove all that `start` made, however far it came. Returns what could not be removed."""
