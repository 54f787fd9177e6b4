"""Control groups that limit the memory of a test's processes."""

import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def limited_cgroup(limit_bytes):
    """A control group inside this process's own. The test is skipped where none can be made."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, limit = (
        ("memory" + own["memory"], "memory.limit_in_bytes") if "memory" in own else (own[""][1:], "memory.max")
    )
    group = Path("/sys/fs/cgroup", root, f"repro-test-{uuid.uuid4().hex}")
    try:
        group.mkdir()
        (group / limit).write_text(str(limit_bytes))
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"cannot limit a control group's memory: {error}")
    try:
        yield group
    finally:
        group.rmdir()
