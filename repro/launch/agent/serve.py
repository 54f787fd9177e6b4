"""The agent that runs on a node, as `repro node NUMBER`.

It starts the node's ranks when the host says so, sends their records back, and never outlives the host for long.
After a stall it also checks the network, because a broken path between two nodes must not be taken for a hang.
"""

import os
import select
import socket
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from repro.launch.agent import messages
from repro.launch.machine import container_oom_kills, oom_kills
from repro.launch.ranks import LOOPBACK, EventFollower, RankProcesses, start_ranks
from repro.protocol import records
from repro.protocol.io import write_text
from repro.stack.interpreter import Interpreter, installed_stack, this_image
from repro.utils.errors import CannotRun

_CONNECT_SECONDS = 4


class _HostConnection:
    """The agent's standard input and output, which lead to the host."""

    def __init__(self, folder: Path) -> None:
        """`folder` is where the node's ranks write their records."""
        self._decoder, self._files = messages.MessageDecoder(), messages.FileSender(folder)
        self._heard_at, self._silence_limit = time.monotonic(), 120.0
        self._pending: list[messages.Instruction] = []

    def send(self, message: messages.AgentMessage) -> None:
        """Send a message. A dead host is no error here, since the agent must still go on to end its ranks."""
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(messages.encode(message))
            sys.stdout.buffer.flush()

    def send_records(self) -> None:
        """Send whatever the ranks have written since the last call."""
        for chunk in self._files.changes():
            self.send(chunk)

    def listen(self) -> messages.Instruction | None:
        """Return the host's next instruction, or None if there is none before the next heartbeat is due.

        The end of the input counts as `Shutdown`. If the host has been silent for too long, raise `CannotRun`.
        """
        deadline = time.monotonic() + messages.HEARTBEAT_SECONDS
        while not self._pending and select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (data := os.read(0, 1 << 20)):
                return messages.Shutdown()
            self._heard_at = time.monotonic()
            for message in self._decoder.feed(data):
                if isinstance(message, messages.KeepAlive):
                    self._silence_limit = message.seconds
                elif isinstance(message, messages.Instruction):
                    self._pending.append(message)
        if self._pending:
            return self._pending.pop(0)
        if time.monotonic() - self._heard_at > self._silence_limit:
            raise CannotRun(f"it heard nothing from the host for {self._silence_limit:.0f} s")
        return None

    def next_instruction(self, ranks: RankProcesses | None = None) -> messages.Instruction:
        """Wait for the host's next instruction, sending heartbeats and the ranks' records meanwhile."""
        while (instruction := self.listen()) is None:
            code = ranks.worker.poll() if ranks else None  # Read first, so that the last records go before the code.
            self.send_records()
            self.send(messages.Heartbeat(time.time(), ranks is not None and ranks.working(), code))
        return instruction


def serve(node: int) -> None:
    """Act as the agent of one node, from its `Hello` until the host lets it exit."""
    image, kills_before, container_kills_before = this_image(), oom_kills(), container_oom_kills()
    problem, awaits_shutdown = None, False
    paused: list[int] = []
    with tempfile.TemporaryDirectory(prefix="repro-node-") as folder:
        host = _HostConnection(Path(folder))
        host.send(messages.Hello(_free_port(), image and replace(image, id=os.environ.get(messages.IMAGE_ID))))
        try:
            instruction = host.next_instruction()
            if isinstance(instruction, messages.StartJob):
                instruction, paused, problem = _run_ranks(instruction, node, Path(folder), host)
            awaits_shutdown = isinstance(instruction, messages.StopRanks)
        except KeyboardInterrupt:
            problem = "it was told to end by a signal"
        except (CannotRun, OSError) as error:
            problem = str(error)
        host.send_records()
    out_of_memory = image is not None and container_oom_kills() > container_kills_before
    host.send(messages.RanksEnded(problem, out_of_memory, oom_kills() - kills_before, paused))
    with suppress(CannotRun):
        # The node stays up, because the other agents may still be checking whether they can reach it.
        while awaits_shutdown and not isinstance(host.listen(), messages.Shutdown):
            pass


def _run_ranks(
    start: messages.StartJob, node: int, folder: Path, host: _HostConnection
) -> tuple[messages.Instruction, list[int], str | None]:
    """Run the node's ranks until the host's next instruction.

    Return that instruction, the ranks that a stall found paused, and any fault of the disk or the network.
    """
    write_text(folder / records.JOB, start.job)
    nodes = len(start.addresses)
    rendezvous = [str(node), str(nodes), start.addresses[0], str(start.port)] if nodes > 1 else []
    addresses = _resolve(start.addresses) if nodes > 1 else []
    variables = {"GLOO_SOCKET_IFNAME": _gloo_interface(addresses, node)} | start.variables[node]
    with start_ranks(_interpreter(start, host), folder, variables, *rendezvous, source=start.worker) as ranks:
        instruction = host.next_instruction(ranks)
        code = ranks.worker.poll()

        def send_heartbeat() -> None:
            host.send(messages.Heartbeat(time.time(), False, code))

        send_heartbeat()
        if (fault := ranks.infrastructure_fault()) or instruction != messages.StopRanks(stalled=True):
            return instruction, [], fault
        events = EventFollower(folder, nodes * start.ranks_per_node)
        events.poll()
        if addresses and (fault := _network_fault(ranks, addresses, node, start.port)):
            return instruction, ranks.dump_stacks(events), fault
        return instruction, ranks.dump_stacks(events, while_waiting=send_heartbeat), None


def _interpreter(start: messages.StartJob, host: _HostConnection) -> Interpreter:
    """Return the interpreter that holds the job's stack. If that is in this image, describe it to the host."""
    if start.python is not None:
        if not Path(start.python).exists():
            raise CannotRun(f"it cannot see {start.python}; put REPRO_CACHE_DIR on a file system that the nodes share")
        return Interpreter(Path(start.python), start.isolated)
    if (installed := installed_stack(start.stack_key or "")) is None:
        raise CannotRun("its image was built for another stack or other pins; build one with `repro image`")
    host.send(messages.StackInfo(installed))
    return installed.interpreter


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def _resolve(hostnames: list[str]) -> list[str]:
    """Return the nodes' IP addresses.

    They are looked up before the ranks start, because a look-up takes a minute to fail on a node that is cut off.
    """
    addresses = []
    for peer, hostname in enumerate(hostnames):
        try:
            addresses.append(socket.gethostbyname(hostname))
        except OSError as error:
            raise CannotRun(f"it cannot find node {peer}, {hostname}: {error.strerror}") from None
    return addresses


def _gloo_interface(addresses: list[str], node: int) -> str:
    """Return the network interface that leads to the other nodes, unless the node's environment already names one.

    By default gloo binds to the address of the machine's own name, which is often a loopback address. A
    single node has no `addresses`, and does use the loopback interface.
    """
    if not addresses:
        return LOOPBACK
    if stated := os.environ.get("GLOO_SOCKET_IFNAME"):
        return stated
    peer = 0 if node else 1
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((addresses[peer], 9))  # This chooses a route, and sends nothing.
            source = route.getsockname()[0]
    except OSError as error:
        raise CannotRun(f"it cannot reach node {peer} at {addresses[peer]}: {error.strerror}") from None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == source for entry in entries)), LOOPBACK)


def _network_fault(ranks: RankProcesses, addresses: list[str], node: int, port: int) -> str | None:
    """Return a fault of the network that would explain a stall, or None if this node sees none."""
    silent = _unacknowledged_peers(ranks.seen)
    if node:
        try:
            with suppress(ConnectionRefusedError):  # A refusal also proves that node 0 can be reached.
                socket.create_connection((addresses[0], port), _CONNECT_SECONDS).close()
        except OSError as error:
            return f"it cannot reach node 0 at {addresses[0]}: {error.strerror or error}"
    if not silent:
        return None
    peer = f"node {addresses.index(silent[0])}" if silent[0] in addresses else "another node"
    return f"it cannot reach {peer} at {silent[0]}: its packets go unanswered"


def _unacknowledged_peers(processes: Iterable[psutil.Process]) -> list[str]:
    """Return the addresses to which the kernel keeps retransmitting these processes' TCP data.

    A peer that only hangs still acknowledges what it receives, so this tells a broken path from a hang. It still does
    after the path has healed, for as long as TCP's pause before the next attempt holds the ranks up.
    """
    open_files, peers = set(), []
    for process in processes:
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(OSError):
                open_files.add(os.fspath(descriptor.readlink()))
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for columns in map(str.split, table.read_text().splitlines()[1:]):
            remote, retransmits, inode = columns[2], columns[6], columns[9]
            if f"socket:[{inode}]" in open_files and int(retransmits, 16) > 1:
                peers.append(_decode_address(remote.partition(":")[0]))
    return peers


def _decode_address(digits: str) -> str:
    """Return the IP address that `/proc/net/tcp` writes as hexadecimal 32-bit words in the machine's byte order."""
    packed = b"".join(int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed).removeprefix("::ffff:")
