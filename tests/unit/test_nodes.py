"""What travels from a node to the host, and what the judge makes of several nodes' records."""

import base64
import signal
from pathlib import Path

import pytest

from repro.launch.agent import messages
from repro.launch.agent.file_sync import Sender, receive
from repro.protocol import records
from repro.protocol.io import append_json, recorded_variables, write_json
from tests.synthetic import prepare, verdict_of


def test_records_arrive_whole_through_noise_and_in_any_slices():
    node, host, decoder = Path("node/rank-1"), Path("host"), messages.Decoder()
    node.mkdir(parents=True)
    sender = Sender(node.parent)

    def deliver():
        stream = b"== a banner ==\n@repro {cut sh" + b"".join(map(messages.encode, sender.changes()))
        chunks = [each for at in range(0, len(stream), 1000) for each in decoder.feed(stream[at : at + 1000])]
        for chunk in chunks:
            receive(chunk, host, range(1, 2))
        return sum(len(base64.b64decode(each.base64)) for each in chunks)

    (node / "events.jsonl").write_text("one\n")
    (node / "end.npz").write_bytes(bytes(range(256)) * 3000)
    (node / "stack.txt").touch()
    deliver()
    with (node / "events.jsonl").open("a") as file:
        file.write("two\n")
    (node / "end.npz").write_bytes(b"shorter")

    assert (deliver(), deliver()) == (len("two\nshorter"), 0)
    assert {e.name: e.read_bytes() for e in (host / "rank-1").iterdir()} == {
        e.name: e.read_bytes() for e in node.iterdir()
    }


@pytest.mark.parametrize("path", ["../x", "/tmp/x", "rank-1/../../x", "rank-0/exit.json", "launch.json", "rank-1"])
def test_a_node_writes_only_its_own_records(path):
    with pytest.raises(ValueError, match="not one of its records"):
        receive(messages.Chunk(path, 0, ""), Path("host/launch"), range(1, 2))
    assert list(Path().iterdir()) == []


def test_a_gap_in_a_record_is_noticed():
    with pytest.raises(ValueError, match="was lost"):
        receive(messages.Chunk("rank-0/steps.jsonl", 5, ""), Path("host"), range(1))


def two_nodes(errors, clock_behind=0, aborted_after=None):
    """`errors` has the time and the error of each rank that raised. `aborted_after` is rank 1's last output."""
    plan = prepare(variants={"only": {}}, invariants=[], bug={"violates": ["completes"]})
    folder = Path("records/only/values")
    nodes = [records.Node("node 0", [0]), records.Node("node 1", [1], 1, clock_behind)]
    write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=1, nodes=nodes))
    for rank, (time, error) in errors.items():
        append_json(folder / f"rank-{rank}" / records.EVENTS, records.Event(0, 1, "main", "backward", 2))
        write_json(folder / f"rank-{rank}" / records.OUTCOME, records.Outcome(time, error))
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


@pytest.mark.parametrize(("said", "kind"), [("what(): ncclRemoteError: a link failed\n", "node_failed"), ("", "crash")])
def test_an_abort_is_judged_by_its_last_output(said, kind):
    assert two_nodes({}, aborted_after=said)[1:] == (kind, "node 1")


def test_a_slow_clock_does_not_make_a_peer_the_first_to_fail():
    errors = {0: (100, "KeyError: 1"), 1: (42, "RuntimeError: Connection closed by peer")}
    assert two_nodes(errors, clock_behind=60) == ("reproduced", "crash", "node 0")


def test_only_allowed_variables_are_recorded():
    allowed = {"NCCL_DEBUG": "INFO", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    others = {"HF_TOKEN": "x", "NCCL_AUTH_TOKEN": "x", "TORCH_HOME": "/home/someone/torch", "USER": "someone"}
    assert recorded_variables(allowed | others) == allowed
