import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster import BASE
from tests.cluster.daemons import Dockerd, Registry, Slurm, base_archive
from tests.support import repro, write_site


@pytest.fixture(scope="session")
def yard():
    """With a short path, for the sockets."""
    folder = Path(tempfile.mkdtemp(prefix="repro-"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def first_engine(yard):
    daemon = Dockerd(yard / "first")
    try:
        daemon("import", "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base_archive(yard), BASE)
        yield daemon
    finally:
        daemon.stop()


@pytest.fixture(scope="session")
def second_engine(yard):
    daemon = Dockerd(yard / "second")
    yield daemon
    daemon.stop()


@pytest.fixture(scope="session")
def registry(yard):
    daemon = Registry(yard / "registry")
    yield daemon.address
    daemon.stop()


@pytest.fixture(scope="session")
def cluster(yard):
    daemons = Slurm(yard / "slurm")
    yield daemons
    daemons.stop()


@pytest.fixture
def engine(first_engine, monkeypatch):
    """The default engine. Every test must leave it with no container and no network."""
    monkeypatch.setenv("DOCKER_HOST", first_engine.address)
    yield first_engine
    assert first_engine.leftovers() == []


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    yield cluster
    assert cluster.jobs() == []


@pytest.fixture(scope="session")
def pushed(first_engine, registry, yard):
    """What `repro image --push` says of thunder-866's image."""
    site = write_site(yard / "site.yaml", base_image=BASE)
    arguments = ["thunder-866", "--site", site, "--push", f"{registry}/repro", "--json"]
    result = repro("image", *arguments, DOCKER_HOST=first_engine.address)
    assert result.returncode == 0, result.stderr
    assert "NVIDIA Deep Learning Container License" in result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="session")
def pulled_into(second_engine, pushed):
    """The second engine, which has nothing of the stack until it pulls that image by digest."""
    assert "@sha256:" in pushed["pushed"]
    assert "repro" not in second_engine("images", "--format={{.Repository}}")
    second_engine("pull", pushed["pushed"])
    return second_engine
