"""Follows the ranks' event files while they are being written."""

import json
from pathlib import Path

from repro.contract import records


class EventFollower:
    def __init__(self, folder: Path, ranks: int) -> None:
        self._paths = [records.rank_folder(folder, rank) / records.EVENTS for rank in range(ranks)]
        self._read = [0] * ranks
        self.latest: dict[int, records.Event] = {}

    def poll(self) -> bool:
        """Whether any rank has entered a phase since the last call."""
        advanced = False
        for rank, path in enumerate(self._paths):
            if not path.exists() or path.stat().st_size == self._read[rank]:
                continue
            with path.open("rb") as file:
                file.seek(self._read[rank])
                whole_lines = file.read().rpartition(b"\n")[0]
            if whole_lines:
                self._read[rank] += len(whole_lines) + 1
                self.latest[rank] = records.Event(**json.loads(whole_lines.rpartition(b"\n")[2]))
                advanced = True
        return advanced
