"""How the Docker client reaches a daemon over ssh, and reads its messages. Nothing here starts a daemon or logs in."""

from pathlib import Path

import pytest

from repro.container import docker_client
from repro.container.docker_client import DaemonSilent, DockerDaemon, follow
from repro.utils.errors import CannotRun
from tests.stand_ins import put_on_path

SETTINGS = '[ "$1" != -G ] || exec printf "user me\\nport 2222\\n"'


@pytest.fixture(autouse=True)
def _short_ssh_deadline(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(docker_client, "SSH_SECONDS", 1)


@pytest.mark.parametrize(("address", "port"), [("ssh://me@node.invalid", 2222), ("ssh://me@node.invalid:22", 22)])
def test_ssh_uses_the_port_of_its_own_config_unless_the_address_has_one(monkeypatch, address, port):
    put_on_path(monkeypatch, ssh=f'{SETTINGS}\necho "$@" >ssh.txt; read -r request; exec cat >/dev/null')

    with pytest.raises(DaemonSilent, match=f"at {address} does"):
        DockerDaemon(address).image_id("any")

    assert Path("ssh.txt").read_text().startswith(f"-l me -p {port} -- node.invalid ")


def test_an_ssh_that_never_answers_is_given_up(monkeypatch):
    put_on_path(monkeypatch, ssh='[ "$1" != -G ] || exec sleep 600\nsleep 600')

    with pytest.raises(DaemonSilent, match="does not answer"):
        DockerDaemon("ssh://node.invalid").image_id("any")


@pytest.mark.parametrize("failure", [{"error": "denied"}, {"errorDetail": {"code": 1, "message": "denied"}}])
def test_an_error_is_read_from_the_old_field_or_the_new(failure):
    with pytest.raises(CannotRun, match=r"^could not build it: denied\nits output$"):
        follow([{"stream": "Step 1/2\nits output\n"}, failure], "build it")
