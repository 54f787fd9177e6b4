"""Runs on a node: starts its ranks when the host says so, sends their records, and never outlives the host."""

import os
import select
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from repro.launch.agent import messages, network
from repro.launch.agent.file_sync import Sender
from repro.launch.machine import container_oom_kills, oom_kills
from repro.launch.ranks import LOOPBACK, Ranks, start_ranks
from repro.launch.watchdog import EventFollower
from repro.protocol import records
from repro.protocol.io import write_text
from repro.stack.interpreter import Interpreter, installed_stack, this_image
from repro.utils.errors import CannotRun

_Instruction = messages.StartJob | messages.Stop | messages.Shutdown


class _Host:
    def __init__(self) -> None:
        self._decoder = messages.Decoder()
        self._heard, self._patience = time.monotonic(), 120.0
        self._waiting: list[_Instruction] = []

    def send(self, message: messages.Message) -> None:
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(messages.encode(message))
            sys.stdout.buffer.flush()

    def listen(self) -> _Instruction | None:
        """For one beat at most."""
        until = time.monotonic() + messages.BEAT_SECONDS
        while not self._waiting and select.select([0], [], [], max(0, until - time.monotonic()))[0]:
            if not (data := os.read(0, 1 << 20)):
                return messages.Shutdown()
            self._heard = time.monotonic()
            for message in self._decoder.feed(data):
                if isinstance(message, messages.KeepAlive):
                    self._patience = message.seconds
                elif isinstance(message, _Instruction):
                    self._waiting.append(message)
        if self._waiting:
            return self._waiting.pop(0)
        if time.monotonic() - self._heard > self._patience:
            raise CannotRun(f"it heard nothing from the host for {self._patience:.0f} s")
        return None

    def next_instruction(self, ranks: Ranks | None = None, sender: Sender | None = None) -> _Instruction:
        while (instruction := self.listen()) is None:
            code = ranks.launcher.poll() if ranks else None
            for chunk in sender.changes() if sender else ():
                self.send(chunk)
            self.send(messages.Heartbeat(time.time(), ranks is not None and ranks.working(), code))
        return instruction


def serve(node: int) -> None:
    host, image = _Host(), this_image()
    kills, own_kills = oom_kills(), container_oom_kills()
    problem, stay = None, False
    paused: list[int] = []
    host.send(messages.Hello(network.free_port(), image and replace(image, id=os.environ.get(messages.IMAGE_ID))))
    with tempfile.TemporaryDirectory(prefix="repro-node-") as name:
        sender = Sender(Path(name))
        try:
            last = host.next_instruction()
            if isinstance(last, messages.StartJob):
                last, paused, problem = _train(last, node, Path(name), host, sender)
            stay = isinstance(last, messages.Stop)
        except KeyboardInterrupt:
            problem = "it was told to end by a signal"
        except (CannotRun, OSError) as error:
            problem = str(error)
        for chunk in sender.changes():
            host.send(chunk)
    full = image is not None and container_oom_kills() > own_kills
    host.send(messages.Ended(problem, full, oom_kills() - kills, paused))
    with suppress(CannotRun):
        while stay and not isinstance(host.listen(), messages.Shutdown):  # The others may yet try to reach us.
            pass


def _train(
    order: messages.StartJob, node: int, folder: Path, host: _Host, sender: Sender
) -> tuple[_Instruction, list[int], str | None]:
    """The instruction that ended it; and after a stall, the paused ranks and what else would explain it."""
    write_text(folder / records.JOB, order.job)
    nodes, master = len(order.addresses), order.addresses[0]
    place = [str(each) for each in (node, nodes, master, order.port)] if nodes > 1 else []
    addresses = _resolve(order) if nodes > 1 else []
    variables = {"GLOO_SOCKET_IFNAME": _interface(addresses, node)} | order.variables[node]
    with (
        _interpreter(order, host).worker("train", str(folder), *place, source=order.worker) as command,
        start_ranks(command, variables, folder) as ranks,
    ):
        last = host.next_instruction(ranks, sender)
        host.send(messages.Heartbeat(time.time(), False, ranks.launcher.poll()))
        if ranks.excuse or not (isinstance(last, messages.Stop) and last.stalled):
            return last, [], ranks.excuse
        events = EventFollower(folder, nodes * order.ranks_per_node)
        events.poll()
        cut = _cut_off(ranks, addresses, node, order.port) if addresses else None
        return last, ranks.dump_stacks(events), cut


def _resolve(order: messages.StartJob) -> list[str]:
    """At the start: on a node that has been cut off, a look-up takes a minute to fail."""
    addresses = []
    for peer, name in enumerate(order.addresses):
        try:
            addresses.append(socket.gethostbyname(name))
        except OSError as error:
            raise CannotRun(f"it cannot find node {peer}, {name}: {error.strerror}") from None
    return addresses


def _interface(addresses: list[str], node: int) -> str:
    if not addresses:
        return LOOPBACK
    peer = 0 if node else 1
    try:
        return os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_towards(addresses[peer])
    except OSError as error:
        raise CannotRun(f"it cannot reach node {peer} at {addresses[peer]}: {error.strerror}") from None


def _cut_off(ranks: Ranks, addresses: list[str], node: int, port: int) -> str | None:
    """How the network would explain a stall."""
    silent = network.unanswered(ranks.seen)
    if node and (reason := network.unreachable(addresses[0], port)):
        return f"it cannot reach node 0 at {addresses[0]}: {reason}"
    if not silent:
        return None
    peer = f"node {addresses.index(silent[0])}" if silent[0] in addresses else "another node"
    return f"it cannot reach {peer} at {silent[0]}: its packets go unanswered"


def _interpreter(order: messages.StartJob, host: _Host) -> Interpreter:
    if order.python is not None:
        if not Path(order.python).exists():
            raise CannotRun(f"it cannot see {order.python}; put REPRO_CACHE_DIR on a file system that the nodes share")
        return Interpreter(Path(order.python), order.isolated)
    if (installed := installed_stack(order.stack_key or "")) is None:
        raise CannotRun("its image was built for another stack or other pins; build one with `repro image`")
    host.send(messages.StackInfo(installed))
    return installed.interpreter
