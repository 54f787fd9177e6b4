"""Watches the nodes of a launch from the host, from their start to their removal.

When a node fails, the ranks on the other nodes crash or hang, which can look just like the reported bug. So a fault of
any node always takes precedence over how the ranks ended.
"""

import json
import signal
import time
from dataclasses import replace

from repro.launch.agent import messages
from repro.launch.agent.causes import last_error, with_remedy
from repro.launch.agent.nodes import NodeGroup, NodeState
from repro.launch.base import InImage, LaunchObserver, LaunchRequest
from repro.launch.ranks import POLL_SECONDS, HangDetector
from repro.protocol import records
from repro.protocol.io import to_jsonable, write_json
from repro.stack.interpreter import worker_source
from repro.utils.errors import CannotRun

_KEEP_ALIVE_SECONDS = 2.0
_DRAIN_SECONDS = 10.0
"""How long the remaining nodes get to send their records after a fault or an interruption."""


class _NodeLost(Exception):
    """A node has failed. `symptom` says what the host saw of that."""

    def __init__(self, node: NodeState, symptom: str) -> None:
        self.node, self.symptom = node, symptom


class _LaunchInterrupted(Exception):
    """The observer has asked the launch to stop."""


def watch_nodes(group: NodeGroup, observer: LaunchObserver) -> None:
    """Run a launch on a group of nodes. However it ends, remove the nodes and write the launch's record."""
    request, watcher, started_at = group.request, _NodeWatcher(group.request, group, observer), time.monotonic()
    write_json(request.folder / records.JOB, request.job)
    record = records.LaunchRecord("interrupted")
    try:
        record = watcher.run()
    finally:
        try:
            watcher.close()
        finally:
            write_json(request.folder / records.LAUNCH, watcher.complete(record, time.monotonic() - started_at))


class _NodeWatcher:
    """Leads the agents of one launch through it, and notices when a node fails."""

    def __init__(self, request: LaunchRequest, group: NodeGroup, observer: LaunchObserver) -> None:
        self.request, self.group, self.observer = request, group, observer
        self.deadlines = request.site.deadlines
        self.nodes = [NodeState(node, request.ranks_of(node), group.stream(node)) for node in range(request.nodes)]
        self._keep_alive_sent_at = 0.0

    def run(self) -> records.LaunchRecord:
        """Start the nodes, run the job on them, and return how the launch ended."""
        try:
            self.group.start()
            self._wait_in_queue()
            self._start_job()
            detector = HangDetector(self.request.job, self.request.folder, self.request.timeout, self.observer.entered)
            return self._stop_ranks(self._wait_for_ranks(detector), detector)
        except _LaunchInterrupted:
            self._drain(lost=None)
            return records.LaunchRecord("interrupted")
        except CannotRun as error:
            return records.LaunchRecord("not_started", str(error))
        except _NodeLost as lost:
            record = self._explain_loss(lost.node, lost.symptom)
            self._drain(lost.node)
            return record

    def close(self) -> None:
        """Remove the nodes, read their last messages, and tell the user of anything that could not be removed."""
        try:
            self._send(messages.Shutdown())
        finally:
            leftovers = self.group.close()
        for node in self.nodes:
            node.read()
            node.stream.unlink(missing_ok=True)
        for leftover in leftovers:
            self.observer.say(leftover)

    def complete(self, record: records.LaunchRecord, seconds: float) -> records.LaunchRecord:
        """Return the record with the launch's duration, its nodes and the images that they ran."""
        nodes = [
            records.Node(self.group.name(node.number), list(node.ranks), node.code, node.clock_behind or 0.0)
            for node in self.nodes
        ]
        requested = self.request.image if isinstance(self.request.stack, InImage) else None
        reported = dict.fromkeys(node.hello.image for node in self.nodes if node.hello and node.hello.image)
        images = [replace(image, reference=None if requested == image.tag else requested) for image in reported]
        return replace(record, seconds=seconds, nodes=nodes, images=images)

    def _wait_in_queue(self) -> None:
        """Wait until a scheduler has allocated the nodes, telling the user whenever its reason for waiting changes."""
        deadline, shown = time.monotonic() + self.deadlines.queue, None
        while reason := self.group.queued():
            if time.monotonic() > deadline:
                raise CannotRun(f"{reason}, and the site's queue deadline of {self.deadlines.queue:g} s has passed")
            if reason != shown:
                self.observer.say(shown := reason)
            if self.observer.stop.wait(POLL_SECONDS):
                raise _LaunchInterrupted

    def _start_job(self) -> None:
        """Wait for every agent's `Hello`, check that they all run the same image, and send them the job."""
        deadline = time.monotonic() + self.deadlines.start
        while late := [node for node in self.nodes if node.hello is None]:
            if time.monotonic() > deadline:
                raise _NodeLost(late[0], f"it did not start within {self.deadlines.start:g} s")
            self._poll()
        tags = [node.hello.image.tag if node.hello and node.hello.image else None for node in self.nodes]
        for node, tag in zip(self.nodes, tags, strict=True):
            if tag != tags[0]:
                raise _NodeLost(node, f"its image is {tag}, and that of node 0 is {tags[0]}; name the image by digest")
            if node.hello and node.hello.image and (image_id := self.group.image_id(node.number)):
                node.hello = replace(node.hello, image=replace(node.hello.image, id=image_id))
        assert self.nodes[0].hello is not None
        self._send(_start_message(self.request, self.group.addresses(), self.nodes[0].hello.port))

    def _wait_for_ranks(self, detector: HangDetector) -> records.LaunchRecord:
        """Wait until the ranks of one node have failed, those of all nodes have finished, or they have stalled."""
        sampled_until = 0.0
        while True:
            self._poll()
            codes = [node.code for node in self.nodes]
            if any(codes) or None not in codes:
                return records.LaunchRecord("exited", code=next(filter(None, codes), 0))
            detector.follow()
            for node in self.nodes:
                if node.frozen_for:  # Its peers had good reason to wait, so that time does not count as a stall.
                    node.frozen_for = 0
                    detector.restart()
            # Time only counts as far as every node has been heard from, or delayed messages would look like a stall.
            age = max(node.age for node in self.nodes)
            if time.monotonic() - age < sampled_until + messages.HEARTBEAT_SECONDS / 2:
                continue
            sampled_until, working = time.monotonic() - age, any(node.worked for node in self.nodes)
            for node in self.nodes:
                node.worked = False
            if stalled := detector.sample(working, age):
                return stalled

    def _stop_ranks(self, record: records.LaunchRecord, detector: HangDetector) -> records.LaunchRecord:
        """Stop the ranks on every node, and return the record with what the agents then report.

        Every node must answer, because only then is it certain that the ranks themselves ended the launch.
        """
        stalled = record.ended == "stalled"
        self._send(messages.StopRanks(stalled))
        while not all(node.ended for node in self.nodes):
            self._poll()
        for node in self.nodes:
            if stalled and node.frozen_for:
                raise _NodeLost(node, f"it was frozen for {node.frozen_for:.0f} s")
            if node.code is not None and node.code in (-signal.SIGKILL, -signal.SIGTERM):
                raise _NodeLost(node, f"its launcher was ended by {signal.Signals(-node.code).name}")
        if stalled and detector.events.poll():  # The ranks moved on after all, so they were slow and not hung.
            record = replace(record, busy=True)
        reports = [node.ended for node in self.nodes if node.ended]
        paused = [rank for report in reports for rank in report.paused_ranks]
        return replace(record, oom_kills=max(report.oom_kills for report in reports), paused_ranks=paused)

    def _drain(self, lost: NodeState | None) -> None:
        """Stop the ranks, and give the nodes other than the lost one a short time to send their records."""
        self._send(messages.StopRanks(stalled=False))
        others = [node for node in self.nodes if node is not lost and node.hello]
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not all(node.ended or node.exited for node in others) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._exchange_messages()

    def _poll(self) -> None:
        """Wait a moment and read the nodes' messages. Raise if the launch was interrupted or a node has failed."""
        if self.observer.stop.wait(POLL_SECONDS):
            raise _LaunchInterrupted
        self._exchange_messages()
        losses = [_NodeLost(node, symptom) for node in self.nodes if (symptom := self._symptom(node))]
        if losses:  # A node that has vanished is the likely cause of the problem that another node reports.
            raise min(losses, key=lambda loss: loss.node.ended is not None)

    def _exchange_messages(self) -> None:
        """Send a `KeepAlive` if one is due, and read what every node has sent."""
        if time.monotonic() - self._keep_alive_sent_at > _KEEP_ALIVE_SECONDS:
            self._keep_alive_sent_at = time.monotonic()
            self._send(messages.KeepAlive(2 * self.deadlines.silence))
        for node in self.nodes:
            exited = node.exited or self.group.exit_of(node.number)  # Ask first, so as not to miss its last messages.
            if not node.hello:
                exited = exited or self.group.failed_start(node.number)
            node.read()
            node.exited = node.exited or exited
            if node.installed:
                self.observer.found(node.installed)
                node.installed = None

    def _send(self, message: messages.AgentMessage) -> None:
        self.group.send(messages.encode(message))

    def _symptom(self, node: NodeState) -> str | None:
        """Return the sign that a node has failed, or None if it is healthy."""
        if node.transfer_error or node.ran_out_of_memory:
            return node.transfer_error or "its container ran out of memory"
        if node.ended:
            return node.ended.problem
        if node.exited:
            code, error = node.exited.code, self._last_error(node)
            if error and not node.hello:
                return f"it could not start: {error}"
            ending = "it was killed (SIGKILL)" if code == 128 + signal.SIGKILL else f"it ended with exit code {code}"
            return f"{ending}: {error}" if error else ending
        if node.hello and time.monotonic() - node.heard_at > self.deadlines.silence:
            return f"it has been silent for {self.deadlines.silence:g} s"
        return None

    def _last_error(self, node: NodeState) -> str:
        path = self.group.log(node.number)
        return last_error(path.read_text(encoding="utf-8", errors="replace")) if path.exists() else ""

    def _explain_loss(self, node: NodeState, symptom: str) -> records.LaunchRecord:
        """Return the record of a launch that lost a node, with the best cause that the launcher can give."""
        diagnosis = None if node.ran_out_of_memory else self.group.diagnose(node.number)
        failed, cause = diagnosis or (self.group.name(node.number), symptom)
        cause = with_remedy(cause)
        return records.LaunchRecord("node_failed", cause, oom_kills=int(node.ran_out_of_memory), failed_node=failed)


def _start_message(request: LaunchRequest, addresses: list[str], port: int) -> messages.StartJob:
    stack = request.stack
    return messages.StartJob(
        job=json.dumps(to_jsonable(request.job)),
        worker=worker_source(),
        ranks_per_node=request.ranks_per_node,
        addresses=addresses,
        port=port,
        variables=[request.variables_of(node) for node in range(request.nodes)],
        stack_key=stack.key if isinstance(stack, InImage) else None,
        python=None if isinstance(stack, InImage) else str(stack.path),
        isolated=isinstance(stack, InImage) or stack.isolated,
    )
