"""A Docker engine. Whatever goes wrong with it becomes one line that names it.

Takes an image to a registry, a file or another engine.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from repro.container.reference import is_ours, split
from repro.protocol.io import replacing
from repro.stack.uv import Progress
from repro.utils.errors import CannotRun

if TYPE_CHECKING:
    from docker import APIClient

LABEL = "thunder-repro"
"""On every container and network that we make."""
_SOCKET = "unix:///var/run/docker.sock"
_ANSWER_SECONDS = 10
SSH_SECONDS = 30
"""For logging in and all the questions of one visit."""
_WORK_SECONDS = 3600


class DockerDaemon:
    def __init__(self, address: str | None = None) -> None:
        """With no address, the engine that the `docker` command would use."""
        self._address = address

    @cached_property
    def address(self) -> str:
        if address := self._address or os.environ.get("DOCKER_HOST"):
            return address
        with suppress(Exception):  # No SDK, or a context that it cannot read.
            from docker import ContextAPI

            context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
            if context and context.name != "default" and context.Host:
                return context.Host
        return _SOCKET

    @contextmanager
    def asked_to(self, doing: str, patient: bool = False) -> Iterator["APIClient"]:
        """`doing` completes "could not ...". Unless `patient`, an engine that is slow to answer counts as stopped."""
        try:
            import requests
            import urllib3
            from docker.utils import kwargs_from_env

            import docker
        except ImportError:
            raise CannotRun("the Docker SDK is not installed here, so there are no containers") from None
        failures = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)
        try:
            settings = kwargs_from_env(environment={**os.environ, "DOCKER_HOST": self.address})
            over_ssh = self.address.startswith("ssh://")
            with (
                _ssh_deadline(over_ssh) as deadline,
                docker.APIClient(**settings, version="auto", timeout=_ANSWER_SECONDS, use_ssh_client=over_ssh) as api,
            ):
                if patient:
                    api.timeout = _WORK_SECONDS
                    deadline.cancel()
                yield api
        except docker.errors.APIError as error:
            raise CannotRun(f"could not {doing}: {error.explanation or error}") from None
        except failures as error:
            raise DaemonSilent(f"could not {doing}: the Docker engine at {self.address} {_trouble(error)}") from None

    def image_id(self, reference: str) -> str | None:
        with self.asked_to(f"look for the image {reference}") as api:
            from docker.errors import NotFound

            with suppress(NotFound):
                return str(api.inspect_image(reference)["Id"])
        return None

    def built_on(self, reference: str) -> str:
        """The day, as year-month-day."""
        with self.asked_to(f"inspect the image {reference}") as api:
            return str(api.inspect_image(reference)["Created"])[:10]

    def ensure_image(self, reference: str, progress: Progress) -> str:
        """The id of the image, pulled first if the engine lacks it."""
        if found := self.image_id(reference):
            return found
        if is_ours(reference):
            raise CannotRun(f"the engine at {self.address} has no image {reference}; build it with `repro image`")
        progress(f"Pulling {reference}")
        with self.asked_to(f"pull {reference}", patient=True) as api:
            follow(api.pull(reference, stream=True, decode=True), f"pull {reference}")
        if (found := self.image_id(reference)) is None:
            raise CannotRun(f"could not pull {reference}: the engine does not have it afterwards")
        return found

    def output(self, image: str, command: list[str], doing: str) -> str:
        """The last line that `command` prints in a container with no network."""
        with self.asked_to(doing, patient=True) as api:
            settings = api.create_host_config(network_mode="none")
            container = api.create_container(image, entrypoint=command, labels=[LABEL], host_config=settings)["Id"]
            try:
                api.start(container)
                failed = bool(api.wait(container)["StatusCode"])
                text = api.logs(container, stdout=not failed, stderr=failed).decode(errors="replace")
            finally:
                api.remove_container(container, force=True)
        last = text.strip().rpartition("\n")[2]
        if failed:
            raise CannotRun(f"could not {doing}: {last}")
        return last


class DaemonSilent(CannotRun):
    """The engine is stopped, frozen or out of reach."""


@contextmanager
def _ssh_deadline(over_ssh: bool) -> Iterator[threading.Timer]:
    """The SDK's timeout does not apply to the ssh that it starts, so we end that ourselves."""
    earlier = set(psutil.Process().children()) if over_ssh else set()

    def hang_up() -> None:
        for child in set(psutil.Process().children()) - earlier:
            with suppress(psutil.Error):
                for each in [*child.children(recursive=True), child] * ("dial-stdio" in " ".join(child.cmdline())):
                    each.kill()

    timer = threading.Timer(SSH_SECONDS, hang_up)
    if over_ssh:
        timer.start()
    try:
        yield timer
    finally:
        timer.cancel()


def follow(messages: Iterable[dict[str, Any]], doing: str) -> None:
    """Read an engine's progress to its end. It reports failure there, under a status of success."""
    printed = ""
    for message in messages:
        if "error" in message:
            said = printed.replace("\x1b[91m", "").replace("\x1b[0m", "")
            output = [line for line in said.splitlines() if line.strip() and not line.startswith((" --->", "Step "))]
            output = [line for line in output if not line.startswith("Removing intermediate")]
            raise CannotRun("\n".join([f"could not {doing}: {message['error']}", *output[-8:]]))
        printed += message.get("stream", "")


def _trouble(error: Exception) -> str:
    if "Permission denied" in str(error):
        return "refuses this user; join the group docker"
    known = ("No such file", "Connection refused", "timed out", "Connection aborted", "Connection broken", "ended prem")
    return "does not answer; is it running?" if any(each in str(error) for each in known) else f"failed: {error}"


def push(engine: DockerDaemon, image: str, reference: str, progress: Progress) -> str:
    """Returns the reference by digest. Where `reference` has no tag, it gets the image's own."""
    repository, tag = split(reference)
    tag = tag or split(image)[1]
    progress(f"Pushing {repository}:{tag}")
    with engine.asked_to(f"push {reference}", patient=True) as api:
        api.tag(image, repository, tag)
        follow(api.push(repository, tag, stream=True, decode=True), f"push {reference}")
    return f"{repository}@{registry_digest(engine, f'{repository}:{tag}')}"


def registry_digest(engine: DockerDaemon, reference: str) -> str:
    """What the registry calls `reference` today. Nothing is pulled."""
    with engine.asked_to(f"ask the registry for {reference}") as api:
        return str(api.inspect_distribution(reference)["Descriptor"]["digest"])


def save(engine: DockerDaemon, image: str, path: Path, progress: Progress) -> None:
    progress(f"Saving {path}")
    with replacing(path) as partial, engine.asked_to(f"save {image}", patient=True) as api, partial.open("wb") as file:
        file.writelines(api.get_image(image))


def copy(source: DockerDaemon, image: str, target: DockerDaemon, progress: Progress) -> None:
    if target.image_id(image):
        return
    progress(f"Copying {image} to {target.address}")
    doing = f"copy {image} to {target.address}"
    with source.asked_to(doing, patient=True) as giver, target.asked_to(doing, patient=True) as taker:
        follow(taker.load_image(giver.get_image(image), quiet=True), doing)
    if not target.image_id(image):
        raise CannotRun(f"could not {doing}: the engine does not have it afterwards")
