"""What the host has heard from one node."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from repro.launch.nodes import protocol
from repro.launch.nodes.mirror import receive
from repro.stack.installed import Installed

_FROZEN_SECONDS = 4.0
"""Between two beats, by the node's own clock: a slow file system delays beats, but does not space them out."""


@dataclass
class Link:
    number: int
    ranks: range
    stream: Path
    hello: protocol.Hello | None = None
    installed: Installed | None = None
    beat: protocol.Beat | None = None
    ended: protocol.Ended | None = None
    gone: protocol.Gone | None = None
    garbled: str | None = None
    frozen_for: float = 0.0
    """The length of its latest absence, until the watcher clears it."""
    worked: bool = False
    """In any beat, until the watcher clears it."""
    clock_behind: float | None = None
    heard: float = field(default_factory=time.monotonic)
    _decoder: protocol.Decoder = field(default_factory=protocol.Decoder)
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

    def _take(self, message: protocol.Message) -> None:
        match message:
            case protocol.Hello():
                self.hello = message
            case protocol.Found():
                self.installed = message.installed
            case protocol.Beat():
                if self.beat and message.time - self.beat.time > _FROZEN_SECONDS:
                    self.frozen_for = message.time - self.beat.time
                behind = time.time() - message.time  # Too large by the delay, so the least is the best.
                self.beat, self.worked = message, self.worked or message.working
                self.clock_behind = behind if self.clock_behind is None else min(self.clock_behind, behind)
            case protocol.Chunk() if not self.garbled:
                try:
                    receive(message, self.stream.parent, self.ranks)
                except ValueError as error:
                    self.garbled = str(error)
            case protocol.Ended():
                self.ended = message
            case protocol.Gone():
                self.gone = message
