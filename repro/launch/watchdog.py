"""Follows the ranks' event files while they are being written.

Decides when ranks have gone too long without reaching a new phase.
"""

import json
import time
from collections import deque
from pathlib import Path

from repro.protocol import records
from repro.protocol.job import Job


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


IDLE_SECONDS = 60.0
"""Ranks that have all been asleep this long are hung: there is no need to wait for the case's timeout."""
_IDLE_SHARE = 0.1


class HangDetector:
    def __init__(self, timeout: float, job: Job | None = None) -> None:
        # A script tells of no phases, and may have its reasons to sleep.
        patient = job is not None and job.model.kind == "script"
        self._timeout, self._window = timeout, timeout if patient else min(timeout, IDLE_SECONDS)
        self._samples: deque[tuple[float, bool]] = deque()
        self._progressed = self._sampled = time.monotonic()

    def restart(self) -> None:
        self._progressed = time.monotonic()
        self._samples.clear()

    @property
    def wants_sample(self) -> bool:
        return time.monotonic() - self._sampled >= min(0.5, self._window / 20)

    def sample(self, working: bool, begun: bool, age: float = 0.0) -> records.LaunchRecord | None:
        """How the launch ends, if it had stalled `age` seconds ago. It has `begun` once a rank has entered a phase."""
        self._sampled = time.monotonic()
        now = self._sampled - age
        self._samples.append((now, working))
        while self._samples[0][0] < now - self._window:
            self._samples.popleft()
        busy = sum(each for _, each in self._samples) > _IDLE_SHARE * len(self._samples)
        limit, waited = self._timeout if busy else self._window, now - self._progressed
        if waited <= (limit if begun else max(limit, IDLE_SECONDS)):
            return None
        return records.LaunchRecord("stalled", f"no progress for {waited:.0f} s", busy=busy)
