import re

import pytest

from repro.stack.lock import committed_lock
from repro.stack.spec import shipped_stack
from tests.support import NEWEST, OLDEST

USUAL_TORCH = {committed_lock(shipped_stack(name)).versions()["torch"] for name in (OLDEST, NEWEST)}


@pytest.fixture(autouse=True)
def _a_further_torch_is_marked(request, tmp_path):
    """Each torch release takes 5 to 7 GB, and `make test` must fit in 15."""
    yield
    trained = [lock for lock in tmp_path.rglob("lock.txt") if any(lock.parent.glob("*/rank-0"))]
    versions = {version for lock in trained for version in re.findall(r"^torch==(\S+)", lock.read_text(), re.MULTILINE)}
    is_marked = any(map(request.node.get_closest_marker, ("further_stack", "long")))
    assert is_marked or versions <= USUAL_TORCH, "mark this test further_stack"
