"""The launcher that runs each node as a Docker container.

If the site lists `hosts`, each container runs on its own Docker daemon and uses that machine's network. Otherwise all
of them run on the default daemon, on a private network.

Only `docker run` goes through the `docker` command, because a site may add any option to it. Everything else goes
through the Docker SDK, which can tell a daemon that is silent from one that refuses a request.
"""

import fcntl
import os
import queue
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO

from repro.container.docker_client import LABEL, DaemonSilent, DockerDaemon
from repro.launch.agent.messages import AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher, LaunchRequest
from repro.launch.runtimes import docker_run_options
from repro.launch.site import Site
from repro.stack.lock import digest
from repro.utils.cache import cache_part, file_lock
from repro.utils.errors import CannotRun

_EXIT_SECONDS = 3
"""How long the agents get to exit by themselves before their containers are removed by force."""
_REMOVE_SECONDS = 15


def daemons_of(site: Site, nodes: int | None = None) -> list[DockerDaemon]:
    """Return the distinct Docker daemons that a launch on that many nodes uses. With None, return all of the site's."""
    addresses = dict.fromkeys(host.engine for host in site.hosts[:nodes])
    return [DockerDaemon(address) for address in addresses] or [DockerDaemon()]


class DockerNodes(NodeGroup):
    """The containers of one launch. Each one is attached to a `docker run` process, which carries its messages."""

    def __init__(self, request: LaunchRequest) -> None:
        super().__init__(request)
        self._hosts = request.site.hosts[: request.nodes]
        self._containers = [f"{request.name}-{node}" for node in range(request.nodes)]
        self._daemons = [DockerDaemon(host.engine) for host in self._hosts] or [DockerDaemon()] * len(self._containers)
        self._has_private_network = request.nodes > 1 and not self._hosts
        self._clients: list[subprocess.Popen[bytes]] = []
        self._inputs: list[queue.SimpleQueue[bytes]] = []
        self._claims, self._created_at = ExitStack(), time.monotonic()

    def commands(self) -> str:
        """Return shell commands that do what `start` does."""
        name, docker = self.request.name, ["docker", f"--host={self._daemons[0].address}"]
        commands = [self._run_command(node) for node in range(self.request.nodes)]
        if self._has_private_network:
            commands.insert(0, [*docker, "network", "create", "--internal", f"--label={LABEL}={name}", name])
        return "".join(shlex.join(command) + "\n" for command in commands)

    def start(self) -> None:
        """Create the private network if there is to be one, and start a container for each node."""
        name = self.request.name
        for daemon in daemons_of(self.request.site, self.request.nodes):
            self._claims.enter_context(_claim(daemon, name))
        if self._has_private_network:
            with self._daemons[0].asked_to("make a network for the nodes") as api:
                api.timeout = 30
                # On an internal network, nothing else can reach the ranks' ports.
                api.create_network(name, internal=True, labels={LABEL: name}, check_duplicate=True)
        for node in range(self.request.nodes):
            with self.stream(node).open("wb") as stream, self.log(node).open("wb") as log:
                # The client gets a session of its own, so that Ctrl-C reaches only the host.
                client = subprocess.Popen(
                    self._run_command(node), stdin=subprocess.PIPE, stdout=stream, stderr=log, start_new_session=True
                )
            self._clients.append(client)
            self._inputs.append(queue.SimpleQueue())
            threading.Thread(target=_feed, args=(self._inputs[-1], client.stdin), daemon=True).start()

    def image_id(self, node: int) -> str | None:
        """Ask the node's daemon which image the container runs."""
        with suppress(CannotRun), self._daemons[node].asked_to("inspect a node") as api:
            return str(api.inspect_container(self._containers[node])["Image"])
        return None

    def name(self, node: int) -> str:
        """Return the node's number with its address."""
        return f"node {node} ({self.addresses()[node]})"

    def addresses(self) -> list[str]:
        """Return the hosts' addresses or else the containers' names, which Docker resolves on a private network."""
        return [host.reached_at for host in self._hosts] or self._containers

    def send(self, data: bytes) -> None:
        """Queue the data for the threads that write to the containers."""
        for pending in self._inputs:
            pending.put(data)

    def exit_of(self, node: int) -> AgentExited | None:
        """Report the exit code of the node's `docker run`, once it has one."""
        if node >= len(self._clients) or (code := self._clients[node].poll()) is None:
            return None
        return AgentExited(code, self._count_oom_events(node) if code else 0)

    def diagnose(self, node: int) -> tuple[str, str] | None:
        """Find out whether the node's daemon has stopped answering, or its container is paused."""
        daemon = self._daemons[node]
        try:
            with daemon.asked_to("inspect a node") as api:
                paused = api.inspect_container(self._containers[node])["State"]["Paused"]
        except DaemonSilent:
            return self.name(node), f"its Docker daemon, {daemon.address}, has stopped answering"
        except CannotRun:
            return None
        return (self.name(node), "its container is paused") if paused else None

    def close(self) -> list[str]:
        """Close the agents' input, end the `docker run` processes, and remove the containers and the network."""
        self.send(b"")
        deadline = time.monotonic() + _EXIT_SECONDS
        for client in self._clients:
            with suppress(subprocess.TimeoutExpired):
                client.wait(max(0, deadline - time.monotonic()))
            if client.poll() is None:
                os.killpg(client.pid, signal.SIGKILL)  # The group includes the client's ssh, if it has one.
            client.wait()
        leftovers = []
        with self._claims:
            for daemon in daemons_of(self.request.site, self.request.nodes):
                try:
                    _remove_launch(daemon, self.request.name)
                except CannotRun as error:
                    leftovers.append(f"The next run on that Docker daemon will clean up, since this one {error}")
        return leftovers

    def _run_command(self, node: int) -> list[str]:
        request = self.request
        network = request.name if self._has_private_network else "host" if request.nodes > 1 else "none"
        options = [f"--name={self._containers[node]}", *docker_run_options(request, network)]
        options += (["--gpus=all"] if request.gpus_per_node else []) + request.site.options.docker
        agent = [request.image, "repro", "node", str(node)]
        return ["docker", f"--host={self._daemons[node].address}", "run", *options, *agent]

    def _count_oom_events(self, node: int) -> int:
        """Return how often a container ran out of memory. It has been removed by now, so only the events can tell."""
        with suppress(CannotRun), self._daemons[node].asked_to("read a node's events") as api:
            now = _unix_time(api.info()["SystemTime"])  # The daemon's clock may differ from the host's.
            since = now - int(time.monotonic() - self._created_at) - 1
            filters = {"container": self._containers[node], "event": "oom"}
            return len(list(api.events(since=since, until=now + 1, filters=filters, decode=True)))
        return 0


def _unix_time(timestamp: str) -> int:
    """Convert one of Docker's timestamps, whose nanoseconds and `Z` Python 3.10 cannot parse, to whole seconds."""
    return int(datetime.fromisoformat(re.sub(r"\.\d+", "", timestamp).replace("Z", "+00:00")).timestamp())


def _feed(pending: "queue.SimpleQueue[bytes]", pipe: IO[bytes]) -> None:
    """Copy from a queue to a pipe until empty data closes it. This needs a thread, as a paused node reads nothing."""
    with suppress(BrokenPipeError), pipe:
        while data := pending.get():
            pipe.write(data)
            pipe.flush()


def _claims_folder(daemon: DockerDaemon) -> Path:
    """Return the folder that has a file for each launch that may have containers or a network on a daemon."""
    return cache_part("launches") / digest(daemon.address)


@contextmanager
def _claim(daemon: DockerDaemon, name: str) -> Iterator[None]:
    """Remove what dead launches left on a daemon, and mark this launch as alive for the duration of the block.

    A live launch keeps its file locked. A file that can be locked is thus from a launch whose host or daemon died.
    """
    for claim in _claims_folder(daemon).glob("*"):
        with suppress(OSError, CannotRun), claim.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_launch(daemon, claim.name)
    with file_lock(_claims_folder(daemon) / name, lambda: None):
        yield


def _remove_launch(daemon: DockerDaemon, name: str) -> None:
    """Remove the containers and the network of a launch from a daemon, and then the file that claims them."""
    labelled, deadline = {"label": f"{LABEL}={name}"}, time.monotonic() + _REMOVE_SECONDS
    with daemon.asked_to(f"remove the containers of {name}") as api:
        from docker.errors import APIError

        while containers := api.containers(all=True, filters=labelled):
            if time.monotonic() > deadline:
                raise CannotRun(f"could not remove the containers of {name} within {_REMOVE_SECONDS} s")
            for container in containers:
                with suppress(APIError):  # The daemon is already removing it.
                    api.remove_container(container["Id"], force=True)
            time.sleep(0.1)
        for network in api.networks(filters=labelled):
            api.remove_network(network["Id"])
    (_claims_folder(daemon) / name).unlink(missing_ok=True)


def unavailable(site: Site) -> str | None:
    """Return why containers cannot be started on the site's Docker daemons, or None if all of those answer."""
    if shutil.which("docker") is None:
        return "the docker command is not installed"
    try:
        for daemon in daemons_of(site):
            with daemon.asked_to("start containers") as api:
                api.ping()
    except CannotRun as error:
        return str(error)
    return None


LAUNCHER = Launcher(
    lambda request, observer: watch_nodes(DockerNodes(request), observer),
    lambda request: DockerNodes(request).commands(),
    unavailable,
)
