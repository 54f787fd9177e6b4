"""Talks to Docker daemons through the SDK, and moves images to a registry, a file or another daemon.

Every failure becomes a `CannotRun` that says what was being done. The SDK is imported only when it is used, because it
is slow to import and is not installed inside our images.
"""

import os
import re
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import psutil

from repro.container.reference import is_ours, split
from repro.protocol.io import replacing
from repro.stack.uv import Progress
from repro.utils.errors import CannotRun

if TYPE_CHECKING:
    from docker import APIClient

LABEL = "thunder-repro"
"""The label on every container and network that `repro` creates."""
_ANSWER_SECONDS = 10
SSH_SECONDS = 30
"""The time allowed for logging in over ssh and for all requests of one `asked_to` block."""
_WORK_SECONDS = 3600
_BUILDER_NOISE = (" --->", "Step ", "Removing intermediate")


class DockerDaemon:
    """A Docker daemon, local or remote. Creating this object does not connect to it."""

    def __init__(self, address: str | None = None) -> None:
        """Refer to the daemon at `address`, or by default to the one that the `docker` command would use."""
        self._address = address

    @cached_property
    def address(self) -> str:
        """Return the given address, or else that of DOCKER_HOST, the Docker context or the default socket."""
        if address := self._address or os.environ.get("DOCKER_HOST"):
            return address
        with suppress(Exception):  # The SDK is missing, or cannot read the user's Docker context.
            from docker import ContextAPI

            context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
            if context and context.name != "default" and context.Host:
                return context.Host
        return "unix:///var/run/docker.sock"

    @cached_property
    def _address_for_sdk(self) -> str:
        """Return the address with the port that ssh would use. Given none, the SDK overrides ssh's own with 22."""
        if not self.address.startswith("ssh://") or re.search(r":\d+$", self.address):
            return self.address
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [
                "ssh",
                "-G",
                "--",
                urlsplit(self.address).netloc,
            ]  # This prints the settings and does not log in.
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SSH_SECONDS)
            if port := re.search(rb"^port (\d+)$", result.stdout, re.MULTILINE):
                return f"{self.address}:{int(port[1])}"
        return self.address

    @contextmanager
    def asked_to(self, doing: str, patient: bool = False) -> Iterator["APIClient"]:
        """Connect to the daemon and yield the SDK's client, turning its errors into `CannotRun`.

        `doing` completes the sentence "could not ...". A daemon that is slow to answer counts as stopped, unless
        `patient` is set for long work such as a build or a pull.
        """
        try:
            import requests
            import urllib3
            from docker.utils import kwargs_from_env

            import docker
        except ImportError:
            raise CannotRun("the Docker SDK is not installed here, so containers cannot be used") from None
        failures = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)
        try:
            settings = kwargs_from_env(environment={**os.environ, "DOCKER_HOST": self._address_for_sdk})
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
            raise DaemonSilent(
                f"could not {doing}: the Docker daemon at {self.address} {_explain_failure(error)}"
            ) from None

    def image_id(self, reference: str) -> str | None:
        """Return the id of an image, or None if the daemon does not have it."""
        with self.asked_to(f"look for the image {reference}") as api:
            from docker.errors import NotFound

            with suppress(NotFound):
                return str(api.inspect_image(reference)["Id"])
        return None

    def built_on(self, reference: str) -> str:
        """Return the day on which an image was created, as year-month-day."""
        with self.asked_to(f"inspect the image {reference}") as api:
            return str(api.inspect_image(reference)["Created"])[:10]

    def ensure_image(self, reference: str, progress: Progress) -> str:
        """Return the id of an image, after pulling it if the daemon does not have it."""
        if image_id := self.image_id(reference):
            return image_id
        if is_ours(reference):
            raise CannotRun(
                f"the Docker daemon at {self.address} has no image {reference}; build it with `repro image`"
            )
        progress(f"Pulling {reference}")
        with self.asked_to(f"pull {reference}", patient=True) as api:
            follow(api.pull(reference, stream=True, decode=True), f"pull {reference}")
            return str(api.inspect_image(reference)["Id"])

    def output(self, image: str, command: list[str], doing: str) -> str:
        """Run a command in a container with no network, and return the last line that it prints."""
        with self.asked_to(doing, patient=True) as api:
            settings = api.create_host_config(network_mode="none")
            container = api.create_container(image, entrypoint=command, labels=[LABEL], host_config=settings)["Id"]
            try:
                api.start(container)
                failed = bool(api.wait(container)["StatusCode"])
                text = api.logs(container, stdout=not failed, stderr=failed).decode(errors="replace")
            finally:
                api.remove_container(container, force=True)
        last_line = text.strip().rpartition("\n")[2]
        if failed:
            raise CannotRun(f"could not {doing}: {last_line}")
        return last_line


class DaemonSilent(CannotRun):
    """The Docker daemon is stopped, frozen or out of reach."""


@contextmanager
def _ssh_deadline(over_ssh: bool) -> Iterator[threading.Timer]:
    """Kill the ssh process that the SDK starts if the block takes too long. The SDK's timeout does not cover it."""
    earlier = set(psutil.Process().children()) if over_ssh else set()

    def hang_up() -> None:
        for child in set(psutil.Process().children()) - earlier:
            with suppress(psutil.Error):
                if "dial-stdio" in " ".join(child.cmdline()):  # The SDK's ssh runs `docker system dial-stdio`.
                    for process in [*child.children(recursive=True), child]:
                        process.kill()

    timer = threading.Timer(SSH_SECONDS, hang_up)
    if over_ssh:
        timer.start()
    try:
        yield timer
    finally:
        timer.cancel()


def follow(messages: Iterable[dict[str, Any]], doing: str) -> None:
    """Read a daemon's progress messages to the end, and raise if one reports an error.

    A build, pull or push that fails still has a successful HTTP status, so the messages are the only evidence.
    """
    printed = ""
    for message in messages:
        if "error" in message or "errorDetail" in message:  # Docker has deprecated the first of these.
            error = message.get("error") or message["errorDetail"].get("message") or message["errorDetail"]
            lines = printed.replace("\x1b[91m", "").replace("\x1b[0m", "").splitlines()
            output = [line for line in lines if line.strip() and not line.startswith(_BUILDER_NOISE)]
            raise CannotRun("\n".join([f"could not {doing}: {error}", *output[-8:]]))
        printed += message.get("stream", "")


def _explain_failure(error: Exception) -> str:
    """Return the end of a sentence that begins "the Docker daemon at ADDRESS"."""
    if "Permission denied" in str(error):
        return "refuses this user; join the group docker"
    signs = ("No such file", "Connection refused", "timed out", "Connection aborted", "Connection broken", "ended prem")
    return "does not answer; is it running?" if any(sign in str(error) for sign in signs) else f"failed: {error}"


def push(daemon: DockerDaemon, image: str, reference: str, progress: Progress) -> str:
    """Push an image as `reference`, and return its name by digest. A reference with no tag gets the image's tag."""
    repository, tag = split(reference)
    tag = tag or split(image)[1]
    progress(f"Pushing {repository}:{tag}")
    with daemon.asked_to(f"push {reference}", patient=True) as api:
        api.tag(image, repository, tag)
        follow(api.push(repository, tag, stream=True, decode=True), f"push {reference}")
    return f"{repository}@{registry_digest(daemon, f'{repository}:{tag}')}"


def registry_digest(daemon: DockerDaemon, reference: str) -> str:
    """Return the digest that the registry has for `reference` today, without pulling it."""
    with daemon.asked_to(f"ask the registry for {reference}") as api:
        return str(api.inspect_distribution(reference)["Descriptor"]["digest"])


def save(daemon: DockerDaemon, image: str, path: Path, progress: Progress) -> None:
    """Write an image to a file that `docker load` reads."""
    progress(f"Saving {path}")
    with replacing(path) as partial, daemon.asked_to(f"save {image}", patient=True) as api, partial.open("wb") as file:
        file.writelines(api.get_image(image))


def copy(source: DockerDaemon, image: str, target: DockerDaemon, progress: Progress) -> None:
    """Stream an image from one daemon to another, unless the target already has it."""
    if target.image_id(image):
        return
    progress(f"Copying {image} to {target.address}")
    doing = f"copy {image} to {target.address}"
    with source.asked_to(doing, patient=True) as source_api, target.asked_to(doing, patient=True) as target_api:
        follow(target_api.load_image(source_api.get_image(image), quiet=True), doing)
    if not target.image_id(image):
        raise CannotRun(f"could not {doing}: the Docker daemon does not have it afterwards")
