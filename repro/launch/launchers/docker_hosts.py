"""Containers as nodes: all on one engine and a network of their own, or each on its own engine."""

import os
import queue
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import IO

from repro.container.docker_client import LABEL, DaemonSilent, DockerDaemon
from repro.launch import cleanup
from repro.launch.agent.messages import AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher, LaunchRequest
from repro.launch.docker_run import image_of, run_options
from repro.launch.site import Site
from repro.utils.errors import CannotRun

_LEAVE_SECONDS = 3


def engines_of(site: Site, nodes: int | None = None) -> list[DockerDaemon]:
    """The engines that a launch on so many nodes uses, each once."""
    addresses = dict.fromkeys(host.engine for host in site.hosts[:nodes])
    return [DockerDaemon(address) for address in addresses] or [DockerDaemon()]


class Containers(NodeGroup):
    def __init__(self, request: LaunchRequest) -> None:
        super().__init__(request)
        self._hosts = request.site.hosts[: request.nodes]
        self._engines = [DockerDaemon(host.engine) for host in self._hosts] or [DockerDaemon()] * request.nodes
        self._network = "none" if request.nodes == 1 else "host" if self._hosts else request.name
        self._clients: list[subprocess.Popen[bytes]] = []
        self._inputs: list[queue.SimpleQueue[bytes]] = []
        self._claims, self._began = ExitStack(), time.monotonic()

    def _container(self, node: int) -> str:
        return f"{self.request.name}-{node}"

    def _network_commands(self) -> list[list[str]]:
        """On a network of their own, nothing else can reach the ranks' ports."""
        name, engine = self.request.name, self._engines[0].address
        create = ["docker", f"--host={engine}", "network", "create", "--internal", f"--label={LABEL}={name}", name]
        return [create] * (self._network == name)

    def _run_command(self, node: int) -> list[str]:
        request = self.request
        options = [f"--name={self._container(node)}", *run_options(request, self._network)]
        options += ["--gpus=all"] * bool(request.gpus_per_node) + request.site.options.docker
        image = image_of(request).reference
        return ["docker", f"--host={self._engines[node].address}", "run", *options, image, "repro", "node", str(node)]

    def commands(self) -> str:
        runs = [self._run_command(node) for node in range(self.request.nodes)]
        return "".join(shlex.join(each) + "\n" for each in [*self._network_commands(), *runs])

    def start(self) -> None:
        for engine in engines_of(self.request.site, self.request.nodes):
            self._claims.enter_context(cleanup.claim(engine, self.request.name))
        for command in self._network_commands():
            try:
                made = subprocess.run(command, capture_output=True, text=True, timeout=30, start_new_session=True)
            except subprocess.TimeoutExpired:
                raise CannotRun(f"the Docker engine at {self._engines[0].address} does not answer") from None
            if made.returncode:
                raise CannotRun(f"could not make a network for the nodes: {made.stderr.strip()}")
        for node in range(self.request.nodes):
            with self.stream(node).open("wb") as stream, self.log(node).open("wb") as log:
                # In a session of its own, so that Ctrl-C reaches us alone.
                client = subprocess.Popen(
                    self._run_command(node), stdin=subprocess.PIPE, stdout=stream, stderr=log, start_new_session=True
                )
            self._clients.append(client)
            self._inputs.append(queue.SimpleQueue())
            threading.Thread(target=_feed, args=(self._inputs[-1], client.stdin), daemon=True).start()

    def image_id(self, node: int) -> str | None:
        engine = self._engines[node]
        with suppress(CannotRun), engine.asked_to("inspect a node") as api:
            return str(api.inspect_container(self._container(node))["Image"])
        return None

    def name(self, node: int) -> str:
        return f"node {node} ({self._hosts[node].reached_at if self._hosts else self._container(node)})"

    def addresses(self) -> list[str]:
        return [host.reached_at for host in self._hosts] or [self._container(n) for n in range(self.request.nodes)]

    def send(self, data: bytes) -> None:
        for each in self._inputs:
            each.put(data)

    def gone(self, node: int) -> AgentExited | None:
        if node >= len(self._clients) or (code := self._clients[node].poll()) is None:
            return None
        kills = 0
        if code:
            # The container is removed by now, and its state with it. The engine's clock may not be ours.
            with suppress(CannotRun), self._engines[node].asked_to("read a node's events") as api:
                now = _seconds(api.info()["SystemTime"])
                began = now - int(time.monotonic() - self._began) - 1
                filters = {"container": self._container(node), "event": "oom"}
                kills = len(list(api.events(since=began, until=now + 1, filters=filters, decode=True)))
        return AgentExited(code, kills)

    def diagnose(self, node: int) -> tuple[str, str] | None:
        engine = self._engines[node]
        try:
            with engine.asked_to("inspect a node") as api:
                paused = api.inspect_container(self._container(node))["State"]["Paused"]
        except DaemonSilent:
            return self.name(node), f"its Docker engine, {engine.address}, has stopped answering"
        except CannotRun:
            return None
        return (self.name(node), "its container is paused") if paused else None

    def close(self) -> list[str]:
        self.send(b"")
        until = time.monotonic() + _LEAVE_SECONDS
        for client in self._clients:
            with suppress(subprocess.TimeoutExpired):
                client.wait(max(0, until - time.monotonic()))
            if client.poll() is None:
                os.killpg(client.pid, signal.SIGKILL)  # With its ssh, if it has one.
            client.wait()
        left = []
        with self._claims:
            for engine in engines_of(self.request.site, self.request.nodes):
                try:
                    cleanup.remove(engine, self.request.name)
                except CannotRun as error:
                    left.append(f"Left for the next run on that engine to remove: {error}")
        return left


def _seconds(moment: str) -> int:
    return int(datetime.fromisoformat(re.sub(r"\.\d+", "", moment).replace("Z", "+00:00")).timestamp())


def _feed(source: "queue.SimpleQueue[bytes]", pipe: IO[bytes]) -> None:
    """In a thread, since a paused node reads nothing. No bytes close the pipe."""
    with suppress(BrokenPipeError), pipe:
        while data := source.get():
            pipe.write(data)
            pipe.flush()


def unavailable(site: Site) -> str | None:
    if shutil.which("docker") is None:
        return "the docker command is not installed"
    for engine in engines_of(site):
        try:
            with engine.asked_to("start containers") as api:
                api.ping()
        except CannotRun as error:
            return str(error)
    return None


LAUNCHER = Launcher(
    lambda request, observer: watch_nodes(Containers(request), observer),
    lambda request: Containers(request).commands(),
    unavailable,
)
