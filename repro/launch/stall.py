"""Decides when ranks have gone too long without reaching a new phase."""

import time
from collections import deque

from repro.contract import records
from repro.contract.job import Job

IDLE_SECONDS = 60.0
"""Ranks that have all been asleep this long are hung: there is no need to wait for the case's timeout."""
_IDLE_SHARE = 0.1


class Stall:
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

    def sample(self, working: bool, begun: bool, age: float = 0.0) -> records.Launch | None:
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
        return records.Launch("stalled", f"no progress for {waited:.0f} s", busy=busy)
