"""Copies a node's records to the host as they are written. So they need no mount, and belong to the host's user."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

from repro.launch.agent.messages import Chunk
from repro.protocol import records

_CHUNK = 1 << 18
_APPENDED = (".jsonl", ".log", ".txt")


class Sender:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[Path, tuple[int, int]] = {}

    def changes(self) -> Iterator[Chunk]:
        """Oldest first, so that a pass's summary arrives after what it vouches for."""
        paths = [self._folder / records.LAUNCH_LOG, *self._folder.glob("rank-*/**/*")]
        stats = {path: path.stat() for path in paths if not path.name.startswith(".") and path.is_file()}
        for path, stat in sorted(
            stats.items(), key=lambda each: (each[1].st_mtime_ns, each[0].name == records.SUMMARY)
        ):
            size, written = self._sent.get(path, (0, 0))
            if (size, written) == (stat.st_size, stat.st_mtime_ns):
                continue
            begin = size if path.suffix in _APPENDED and size <= stat.st_size else 0
            with path.open("rb") as file:
                file.seek(begin)
                for offset in range(begin, max(stat.st_size, 1), _CHUNK):
                    data = file.read(min(_CHUNK, stat.st_size - offset))
                    yield Chunk(str(path.relative_to(self._folder)), offset, base64.b64encode(data).decode())
            self._sent[path] = (stat.st_size, stat.st_mtime_ns)


def receive(chunk: Chunk, folder: Path, ranks: range) -> None:
    """A node may write to the folders of its own ranks, and add to the launch's log."""
    data = base64.b64decode(chunk.base64)
    if chunk.path == records.LAUNCH_LOG:
        with (folder / records.LAUNCH_LOG).open("ab") as log:
            log.write(data)
        return
    found = re.fullmatch(r"rank-(\d+)(/[^./\0][^/\0]*)+", chunk.path)
    if not found or int(found[1]) not in ranks:
        raise ValueError(f"it sent {chunk.path!r:.80}, which is not one of its records")
    path = folder / chunk.path
    path.parent.mkdir(parents=True, exist_ok=True)
    if chunk.offset not in (0, path.stat().st_size if path.exists() else 0):
        raise ValueError(f"a part of {chunk.path} was lost on the way")
    with path.open("ab" if chunk.offset else "wb") as file:
        file.write(data)
