"""The diagnosis of three NCCL ranks that stalled on a real GPU, from their records as they are and as altered."""

import json
from pathlib import Path

import pytest

from repro.protocol import records
from repro.protocol.io import append_json, to_jsonable, write_json
from repro.run.folder import judge_folder
from tests.support import gpu_run


def judged(cell):
    """Return the status and the failure of a cell's run."""
    verdict = to_jsonable(judge_folder(gpu_run(f"nccl-{cell}")).verdict)
    return verdict["status"], verdict["failures"][f"{cell}/only"]


def file_of(cell, rank, name=None):
    """Return one of a rank's files, by default its flight record."""
    folder = gpu_run(f"nccl-{cell}") / "records" / cell / "only" / "values" / f"rank-{rank}"
    return folder / (name or f"flight-record-{rank}.json")


def alter(path: Path, change):
    write_json(path, change(json.loads(path.read_text())))


@pytest.mark.parametrize(
    ("cell", "status", "absent", "says"),
    [
        ("asleep", "reproduced", [2], "rank 2 did not join and slept at nccl_hang.py:24"),
        ("working", "inconclusive", [2], "rank 2 did not join and kept working at nccl_hang.py:25"),
        ("different", "reproduced", [], "on ranks 0 and 1 and broadcast of 4 Float at nccl_hang.py:28 on rank 2"),
        ("crossed", "reproduced", [0, 1, 2], "number 2 of another group of ranks 0-2, but ranks 0 and 1 did not join"),
    ],
)
def test_ranks_that_spun_in_nccl_are_diagnosed_from_their_flight_records(cell, status, absent, says):
    actual, failure = judged(cell)
    assert (actual, failure["absent_ranks"], says in failure["flight_recorder"]) == (status, absent, True)


@pytest.mark.parametrize("cell", ["asleep", "working", "different"])
def test_a_rank_that_moves_on_while_the_ranks_dump_was_only_slow(cell):
    asked_at = json.loads(file_of(cell, 2, records.STACK_ASKED).read_text())
    append_json(file_of(cell, 2, records.EVENTS), records.Event(asked_at + 1, 1, "main", "backward", 1))
    assert judged(cell)[0] == "inconclusive"


@pytest.mark.parametrize(("asleep", "status"), [(61, "inconclusive"), (1000, "reproduced")])
def test_a_script_must_have_slept_for_half_of_its_time(asleep, status):
    for rank in range(3):
        alter(file_of("asleep", rank, records.STACK_ASKED), lambda time: time + 1740)
    write_json(file_of("asleep", 2, records.ASLEEP), asleep)
    assert judged("asleep")[0] == status


def test_a_rank_that_left_no_record_may_yet_wake_the_one_that_sleeps():
    file_of("asleep", 1).unlink()
    assert judged("asleep")[0] == "inconclusive"


def test_so_may_a_rank_that_works_outside_the_group():
    for rank in range(3):
        alter(file_of("asleep", rank), lambda record: record | {"groups": record["groups"] | {"9": [0, 1, 2, 3]}})
    assert judged("asleep")[0] == "inconclusive"


def test_the_collectives_of_gloo_are_not_compared_with_those_of_nccl():
    for rank, backend in enumerate(["nccl", "nccl", "gloo"]):
        alter(file_of("different", rank), lambda record, backend=backend: record | {"backend": backend})
    assert judged("different")[0] == "inconclusive"


def test_sends_that_the_recorder_no_longer_has_may_have_made_the_numbers_uneven():
    def with_sends(record):
        return record | {"collectives": [entry | {"earlier_sends": 4} for entry in record["collectives"]]}

    alter(file_of("different", 0), with_sends)
    assert judged("different")[0] == "inconclusive"


def test_a_collective_that_one_rank_has_finished_is_not_blamed_on_the_network():
    def further_on(record):
        return record | {"collectives": [*record["collectives"], record["collectives"][0] | {"number": 2}]}

    alter(file_of("working", 2), further_on)

    status, failure = judged("working")
    assert (status, "network" in failure["message"]) == ("inconclusive", False)
    assert failure["flight_recorder"].endswith("only some of them had finished it")
