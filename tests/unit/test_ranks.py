"""What the host gives to ranks that start, and how long it waits for ranks that have stalled."""

import subprocess
from pathlib import Path

from repro.launch import ranks
from repro.protocol.flight_record import DUMP_MARKER
from repro.protocol.io import write_text


def test_the_host_waits_for_as_long_as_a_rank_writes_its_flight_record(monkeypatch):
    monkeypatch.setattr(ranks, "_STACK_SECONDS", 0)
    marker, waits = Path("rank-0", DUMP_MARKER.format(7)), []
    write_text(marker, "")

    def finish_at_the_third_wait():
        waits.append(marker.exists())
        if len(waits) == 3:
            marker.unlink()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        processes = ranks.RankProcesses(worker, Path(), Path())
        processes.dump_stacks(ranks.EventFollower(Path(), 1), finish_at_the_third_wait)

    assert waits == [True, True, True]
