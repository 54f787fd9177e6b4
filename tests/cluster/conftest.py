"""Fixtures that start the daemons once for the session, and check that each test leaves nothing on them."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster import BASE
from tests.cluster.daemons import Dockerd, Registry, Slurm, base_archive
from tests.cluster.gpu_base import build_gpu_base
from tests.support import repro, write_site


@pytest.fixture(scope="session")
def daemon_folder():
    """Return a folder for the daemons' files. Its path is short, because that of a Unix socket must be."""
    folder = Path(tempfile.mkdtemp(prefix="repro-"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def first_dockerd(daemon_folder):
    """Start the Docker daemon that builds images, and give it the base image."""
    daemon = Dockerd(daemon_folder / "first")
    try:
        daemon(
            "import",
            "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            base_archive(daemon_folder),
            BASE,
        )
        yield daemon
    finally:
        daemon.stop()


@pytest.fixture(scope="session")
def gpu_base(first_dockerd, daemon_folder):
    """Give the first Docker daemon a base image with Python 3.10, and return its name."""
    return build_gpu_base(first_dockerd, daemon_folder)


@pytest.fixture(scope="session")
def second_dockerd(daemon_folder):
    """Start an empty Docker daemon, which stands for another machine."""
    daemon = Dockerd(daemon_folder / "second")
    yield daemon
    daemon.stop()


@pytest.fixture(scope="session")
def registry(daemon_folder):
    """Start an image registry, and return its address."""
    daemon = Registry(daemon_folder / "registry")
    yield daemon.address
    daemon.stop()


@pytest.fixture(scope="session")
def cluster(daemon_folder):
    """Start a Slurm cluster of two nodes."""
    daemons = Slurm(daemon_folder / "slurm")
    yield daemons
    daemons.stop()


@pytest.fixture
def dockerd(first_dockerd, monkeypatch):
    """Make the first Docker daemon the default one. The test must leave no container and no network on it."""
    monkeypatch.setenv("DOCKER_HOST", first_dockerd.address)
    yield first_dockerd
    assert first_dockerd.leftovers() == []


@pytest.fixture
def slurm(cluster, monkeypatch):
    """Point Slurm's commands at the test cluster. The test must leave no job on it."""
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    yield cluster
    assert cluster.jobs() == []


@pytest.fixture(scope="session")
def pushed(first_dockerd, registry, daemon_folder):
    """Build and push the image of thunder-866, and return what `repro image --json` says of it."""
    site = write_site(daemon_folder / "site.yaml", base_image=BASE)
    arguments = ["thunder-866", "--site", site, "--push", f"{registry}/repro", "--json"]
    result = repro("image", *arguments, DOCKER_HOST=first_dockerd.address)
    assert result.returncode == 0, result.stderr
    assert "NVIDIA Deep Learning Container License" in result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="session")
def pulled_into(second_dockerd, pushed):
    """Return the second Docker daemon after it has pulled that image by digest. Before, it has none of the stack."""
    assert "@sha256:" in pushed["pushed"]
    assert "repro" not in second_dockerd("images", "--format={{.Repository}}")
    second_dockerd("pull", pushed["pushed"])
    return second_dockerd
