"""What repro/container reports of a real Docker daemon's successes and failures. No image here has a stack."""

import pytest

from repro.container import docker_client
from repro.container.build import build
from repro.container.docker_client import DockerDaemon
from repro.container.stages import ImageStage
from repro.utils.errors import CannotRun
from tests.cluster import BASE, MARKS
from tests.cluster.daemons import free_port

pytestmark = MARKS


class FileStage(ImageStage):
    def __init__(self, path):
        self.path = path

    def files(self):
        return {self.path: b"some text"}


def test_a_small_image_is_built_pushed_and_pulled(dockerd, registry):
    daemon = DockerDaemon()
    image = build(daemon, BASE, [FileStage("note")], print)

    pushed = docker_client.push(daemon, image.tag, f"{registry}/small:1", print)
    dockerd("rmi", image.tag, f"{registry}/small:1")

    assert daemon.ensure_image(pushed, print) == image.id
    assert daemon.output(pushed, ["cat", "/opt/repro/note"], "read it") == "some text"


def test_a_failed_build_is_reported_with_its_output(dockerd):
    with pytest.raises(CannotRun, match=r"(?s)could not build .*non-zero code: 1.*JSONDecodeError"):
        build(DockerDaemon(), BASE, [FileStage("stacks/broken/planned.json")], print)


def test_a_failed_pull_and_a_failed_push_are_reported(dockerd, registry):
    with pytest.raises(CannotRun, match=r"could not pull .*not found"):
        DockerDaemon().ensure_image(f"{registry}/absent:1", print)
    with pytest.raises(CannotRun, match=r"could not push .*connection refused"):
        docker_client.push(DockerDaemon(), BASE, f"127.0.0.1:{free_port()}/base:1", print)


def test_a_container_is_found_by_name_on_an_internal_network(dockerd):
    dockerd("network", "create", "--internal", "inside")
    try:
        dockerd("run", "--detach", "--init", "--network=inside", "--name=peer", BASE, "sleep", "600")
        connect = "import socket; print(socket.socket().connect_ex(('peer', 1)))"
        assert dockerd("run", "--rm", "--network=inside", BASE, "python3", "-c", connect) == "111", "it was refused"
    finally:
        dockerd.attempt("rm", "--force", "peer")
        dockerd("network", "rm", "inside")
