"""Watches a launch's nodes from their start to their removal. A node's fault outranks whatever its peers made of it."""

import json
import signal
import time
from dataclasses import replace

from repro.launch.agent import messages
from repro.launch.agent.nodes import NodeGroup, NodeState
from repro.launch.base import InImage, LaunchObserver, LaunchRequest
from repro.launch.watchdog import EventFollower, HangDetector
from repro.protocol import records
from repro.protocol.io import to_jsonable, write_json
from repro.stack.interpreter import worker_source
from repro.utils.errors import CannotRun

_POLL_SECONDS = 0.1
_REASSURE_SECONDS = 2.0
_LAST_WORDS_SECONDS = 10.0
"""How long the other nodes get to send their records, once nothing is left to decide."""


class _Lost(Exception):
    def __init__(self, link: NodeState, symptom: str) -> None:
        self.link, self.symptom = link, symptom


class _Interrupted(Exception):
    pass


def watch_nodes(group: NodeGroup, observer: LaunchObserver) -> None:
    request, watch, began = group.request, _Watch(group, observer), time.monotonic()
    write_json(request.folder / records.JOB, request.job)
    ended = records.LaunchRecord("interrupted")
    try:
        ended = watch.run()
    finally:
        try:
            for leftover in watch.close():
                observer.say(leftover)
        finally:
            nodes, images = watch.nodes(), watch.images()
            ended = replace(ended, seconds=time.monotonic() - began, nodes=nodes, images=images)
            write_json(request.folder / records.LAUNCH, ended)


class _Watch:
    def __init__(self, group: NodeGroup, observer: LaunchObserver) -> None:
        self.group, self.observer, self.request = group, observer, group.request
        self.deadlines, size = self.request.site.deadlines, self.request.ranks_per_node
        self.links = [NodeState(n, range(n * size, (n + 1) * size), group.stream(n)) for n in range(self.request.nodes)]
        self.events = EventFollower(self.request.folder, self.request.job.processes)
        self._reassured = 0.0

    def run(self) -> records.LaunchRecord:
        try:
            self.group.start()
            self._wait_in_queue()
            self._gather()
            return self._stop(self._train())
        except _Interrupted:
            self._hear_out(None)
            return records.LaunchRecord("interrupted")
        except CannotRun as error:
            return records.LaunchRecord("not_started", str(error))
        except _Lost as lost:
            failed = self._blame(lost)
            self._hear_out(lost.link)
            return failed

    def _wait_in_queue(self) -> None:
        until, told = time.monotonic() + self.deadlines.queue, None
        while reason := self.group.queued():
            if time.monotonic() > until:
                raise CannotRun(f"{reason}, and has for {self.deadlines.queue:g} s, the site's deadline for the queue")
            if reason != told:
                self.observer.say(told := reason)
            if self.observer.stop.wait(_POLL_SECONDS):
                raise _Interrupted

    def _gather(self) -> None:
        until = time.monotonic() + self.deadlines.start
        while late := [link for link in self.links if link.hello is None]:
            if time.monotonic() > until:
                raise _Lost(late[0], f"it did not start within {self.deadlines.start:g} s")
            self._poll()
        tags = [link.hello.image.tag if link.hello and link.hello.image else None for link in self.links]
        for link, tag in zip(self.links, tags, strict=True):
            if tag != tags[0]:
                raise _Lost(link, f"its image is {tag}, and that of node 0 is {tags[0]}; name the image by digest")
            if link.hello and link.hello.image and (found := self.group.image_id(link.number)):
                link.hello = replace(link.hello, image=replace(link.hello.image, id=found))
        assert self.links[0].hello is not None
        self.group.send(messages.encode(_order(self.request, self.group.addresses(), self.links[0].hello.port)))

    def _train(self) -> records.LaunchRecord:
        events, stall, known_until = self.events, HangDetector(self.request.timeout, self.request.job), 0.0
        while True:
            self._poll()
            codes = [link.code for link in self.links]
            if any(codes) or None not in codes:
                return records.LaunchRecord("exited", code=next(filter(None, codes), 0))
            if events.poll():
                stall.restart()
                self.observer.entered(events.latest[min(events.latest)])
            for link in (each for each in self.links if each.frozen_for):  # Its peers had good reason to wait.
                link.frozen_for = 0
                stall.restart()
            age = max(link.age for link in self.links)
            if time.monotonic() - age < known_until + messages.BEAT_SECONDS / 2:
                continue
            known_until, working = time.monotonic() - age, any(link.worked for link in self.links)
            for link in self.links:
                link.worked = False
            if stalled := stall.sample(working, bool(events.latest), age):
                return stalled

    def _stop(self, ended: records.LaunchRecord) -> records.LaunchRecord:
        """Every node must answer: only then is it known that the ranks themselves ended the launch."""
        self.group.send(messages.encode(messages.Stop(ended.ended == "stalled")))
        while not all(link.ended for link in self.links):
            self._poll()
        for link in self.links:
            if ended.ended == "stalled" and link.frozen_for:
                raise _Lost(link, f"it stood still for {link.frozen_for:.0f} s")
            if link.code is not None and link.code in (-signal.SIGKILL, -signal.SIGTERM):
                raise _Lost(link, f"its launcher was ended by {signal.Signals(-link.code).name}")
        if ended.ended == "stalled" and self.events.poll():  # They moved on after all, so they were not hung.
            ended = replace(ended, busy=True)
        reports = [link.ended for link in self.links if link.ended]
        paused = [rank for each in reports for rank in each.paused_ranks]
        return replace(ended, oom_kills=max(each.oom_kills for each in reports), paused_ranks=paused)

    def _poll(self) -> None:
        if self.observer.stop.wait(_POLL_SECONDS):
            raise _Interrupted
        self._listen()
        symptoms = [(link, symptom) for link in self.links if (symptom := self._symptom(link))]
        if symptoms:  # A node that is gone explains one that only complains.
            raise _Lost(*min(symptoms, key=lambda each: each[0].ended is not None))

    def _listen(self) -> None:
        if time.monotonic() - self._reassured > _REASSURE_SECONDS:
            self._reassured = time.monotonic()
            self.group.send(messages.encode(messages.KeepAlive(2 * self.deadlines.silence)))
        for link in self.links:
            gone = link.gone or self.group.gone(link.number)  # First, so that its last words are read.
            link.read()
            link.gone = link.gone or gone
            if link.installed:
                self.observer.found(link.installed)
                link.installed = None

    def _symptom(self, link: NodeState) -> str | None:
        if link.garbled or _out_of_memory(link):
            return link.garbled or "its container ran out of memory"
        if link.ended:
            return link.ended.problem
        if link.gone:
            code, said = link.gone.code, _complaint(self.group, link)
            how = "was killed (SIGKILL)" if code == 128 + signal.SIGKILL else f"ended with exit code {code}"
            return f"it could not start: {said}" if said and not link.hello else f"it {how}" + f": {said}" * bool(said)
        if link.hello and time.monotonic() - link.heard > self.deadlines.silence:
            return f"it has been silent for {self.deadlines.silence:g} s"
        return None

    def _blame(self, lost: _Lost) -> records.LaunchRecord:
        link = lost.link
        full = _out_of_memory(link)
        found = None if full else self.group.diagnose(link.number)
        who, cause = found or (self.group.name(link.number), lost.symptom)
        if "could not select device driver" in cause:
            cause = "its engine has no GPU runtime; install the NVIDIA Container Toolkit there, or use --scale cpu"
        elif "error setting rlimit" in cause:
            cause += "; leave that limit alone, as in `ulimits: {memlock: null}`"
        return records.LaunchRecord("node_failed", cause, oom_kills=int(full), failed_node=who)

    def _hear_out(self, lost: NodeState | None) -> None:
        self.group.send(messages.encode(messages.Stop(False)))
        others = [link for link in self.links if link is not lost and link.hello]
        until = time.monotonic() + _LAST_WORDS_SECONDS
        while not all(link.ended or link.gone for link in others) and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
            self._listen()

    def close(self) -> list[str]:
        try:
            self.group.send(messages.encode(messages.Shutdown()))
        finally:
            leftovers = self.group.close()
        for link in self.links:
            link.read()
            link.stream.unlink(missing_ok=True)
        return leftovers

    def nodes(self) -> list[records.Node]:
        name = self.group.name
        return [records.Node(name(e.number), list(e.ranks), e.code, e.clock_behind or 0.0) for e in self.links]

    def images(self) -> list[records.Image]:
        stack = self.request.stack
        asked = stack.reference if isinstance(stack, InImage) else None
        found = dict.fromkeys(link.hello.image for link in self.links if link.hello and link.hello.image)
        return [replace(each, reference=None if asked == each.tag else asked) for each in found]


def _out_of_memory(link: NodeState) -> bool:
    return bool((link.ended and link.ended.out_of_memory) or (link.gone and link.gone.oom_kills))


def _complaint(group: NodeGroup, link: NodeState) -> str:
    path = group.log(link.number)
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    said = [each.strip() for each in lines if each.strip() and "--help'" not in each and "WARNING" not in each]
    errors = [each for each in said if "Error response from daemon" in each]
    return (errors or said or [""])[-1].rpartition("Error response from daemon: ")[2]


def _order(request: LaunchRequest, addresses: list[str], port: int) -> messages.StartJob:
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
