"""What travels between a node and the host, when ranks count as stalled, and how several nodes' records are judged."""

import base64
import signal
import time
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from repro.launch.agent import messages
from repro.launch.ranks import HangDetector
from repro.protocol import records
from repro.protocol.io import append_json, recorded_variables, write_json
from tests.synthetic import prepare, verdict_of


def test_the_messages_are_still_those_of_the_agent_in_released_images():
    released = {
        "order": "job worker ranks_per_node addresses port variables stack_key python isolated",
        "wait": "seconds",
        "stop": "stalled",
        "leave": "",
        "hello": "port image",
        "found": "installed",
        "beat": "time working code",
        "chunk": "path offset base64",
        "ended": "problem out_of_memory oom_kills paused_ranks",
        "gone": "code oom_kills",
    }
    current = {message.kind: {field.name for field in fields(message)} for message in get_args(messages.AgentMessage)}

    for kind, names in released.items():
        assert set(names.split()) <= current[kind]


def test_an_event_has_no_field_that_the_agent_in_released_images_would_refuse():
    assert [field.name for field in fields(records.Event)] == ["time", "pid", "role", "phase", "step"]


def test_records_arrive_whole_through_noise_and_in_any_slices():
    node, host, decoder = Path("node/rank-1"), Path("host"), messages.MessageDecoder()
    node.mkdir(parents=True)
    sender = messages.FileSender(node.parent)

    def deliver():
        stream = b"== a banner ==\n@repro {cut sh" + b"".join(map(messages.encode, sender.changes()))
        chunks = [chunk for at in range(0, len(stream), 1000) for chunk in decoder.feed(stream[at : at + 1000])]
        for chunk in chunks:
            messages.receive_chunk(chunk, host, range(1, 2))
        return sum(len(base64.b64decode(chunk.base64)) for chunk in chunks)

    (node / "events.jsonl").write_text("one\n")
    (node / "end.npz").write_bytes(bytes(range(256)) * 3000)
    (node / "stack.txt").touch()
    deliver()
    with (node / "events.jsonl").open("a") as file:
        file.write("two\n")
    (node / "end.npz").write_bytes(b"shorter")

    assert (deliver(), deliver()) == (len("two\nshorter"), 0)
    received = {path.name: path.read_bytes() for path in (host / "rank-1").iterdir()}
    assert received == {path.name: path.read_bytes() for path in node.iterdir()}


@pytest.mark.parametrize("path", ["../x", "/tmp/x", "rank-1/../../x", "rank-0/exit.json", "launch.json", "rank-1"])
def test_a_node_writes_only_its_own_records(path):
    with pytest.raises(ValueError, match="not one of its records"):
        messages.receive_chunk(messages.FileChunk(path, 0, ""), Path("host/launch"), range(1, 2))
    assert list(Path().iterdir()) == []


def test_a_gap_in_a_record_is_noticed():
    with pytest.raises(ValueError, match="was lost"):
        messages.receive_chunk(messages.FileChunk("rank-0/steps.jsonl", 5, ""), Path("host"), range(1))


@pytest.mark.parametrize(
    ("timeout", "working", "has_phase", "limit"),
    [(300, False, True, 60), (300, True, True, 300), (10, False, True, 10), (10, False, False, 60)],
)
def test_sleeping_ranks_stall_after_a_minute_and_working_ones_at_the_timeout(timeout, working, has_phase, limit):
    job, entered = prepare().variants[0].launches[0].job, []
    if has_phase:
        append_json(Path("rank-1", records.EVENTS), records.Event(time.time(), 1, "main", "backward", 2))
    detector = HangDetector(job, Path(), timeout, entered.append)
    detector.follow()

    # A negative age puts a sample in the future, so that the test need not wait.
    before, after = detector.sample(working, age=-(limit - 5)), detector.sample(working, age=-(limit + 1))

    assert (before, after.ended, after.busy) == (None, "stalled", working)
    assert [event.phase for event in entered] == (["backward"] if has_phase else [])


def two_nodes(errors, clock_behind=0, aborted_after=None):
    """Judge a launch of one rank on each of two nodes, and return its status, its kind of failure and the failed node.

    `errors` has the time and the error of each rank that raised. With `aborted_after`, rank 1 printed that and aborted.
    """
    plan = prepare(variants={"only": {}}, invariants=[], bug={"violates": ["completes"]})
    folder = Path("records/only/values")
    nodes = [records.Node("node 0", [0]), records.Node("node 1", [1], 1, clock_behind)]
    write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=1, nodes=nodes))
    for rank, (raised_at, error) in errors.items():
        append_json(folder / f"rank-{rank}" / records.EVENTS, records.Event(0, 1, "main", "backward", 2))
        write_json(folder / f"rank-{rank}" / records.OUTCOME, records.Outcome(raised_at, error))
    if aborted_after is not None:
        append_json(folder / "rank-1" / records.EVENTS, records.Event(0, 1, "main", "backward", 2))
        write_json(folder / "rank-1" / records.EXIT, records.Exit(1, -signal.SIGABRT))
        (folder / "rank-1" / records.OUTPUT).write_text(aborted_after)
    verdict = verdict_of(plan)
    return verdict["status"], verdict["failures"]["only"]["kind"], verdict["failures"]["only"]["node"]


def test_a_lost_connection_between_nodes_is_never_the_bug():
    assert two_nodes({0: (100, "RuntimeError: Connection closed by peer")}) == ("inconclusive", "node_failed", "node 0")


def test_a_broken_pipe_of_the_programs_own_is_the_bug():
    assert two_nodes({0: (100, "BrokenPipeError: [Errno 32] Broken pipe")})[:2] == ("reproduced", "crash")


@pytest.mark.parametrize(
    ("output", "kind"), [("what(): ncclRemoteError: a link failed\n", "node_failed"), ("", "crash")]
)
def test_an_abort_is_judged_by_its_last_output(output, kind):
    assert two_nodes({}, aborted_after=output)[1:] == (kind, "node 1")


def test_a_slow_clock_does_not_make_a_peer_the_first_to_fail():
    errors = {0: (100, "KeyError: 1"), 1: (42, "RuntimeError: Connection closed by peer")}
    assert two_nodes(errors, clock_behind=60) == ("reproduced", "crash", "node 0")


def test_only_allowed_variables_are_recorded():
    allowed = {"NCCL_DEBUG": "INFO", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    others = {"HF_TOKEN": "x", "NCCL_AUTH_TOKEN": "x", "TORCH_HOME": "/home/someone/torch", "USER": "someone"}
    assert recorded_variables(allowed | others) == allowed
