import os
import time

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Leave out the long tests unless -m names them, so that -m 'not stack' does not turn them on."""
    if "long" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[test for test in items if test.get_closest_marker("long")])
        items[:] = [test for test in items if not test.get_closest_marker("long")]


def pytest_runtest_setup(item):
    """Skip a test that would start after the Unix time in TESTS_START_BY, with which CI keeps to its time."""
    if time.time() > float(os.environ.get("TESTS_START_BY", "inf")):
        pytest.skip("CI has no time left for this test")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The same scale on every machine.
    # No test may reach the machine's own Docker daemon or cluster.
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / ".docker"))
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    for name in ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"):
        monkeypatch.delenv(name, raising=False)
