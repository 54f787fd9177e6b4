"""The diagnosis of a stall at scale `full`, on dumps that torch's flight recorder writes in stuck ranks."""

import json
import os
import pickle
import shutil
import subprocess
from dataclasses import astuple
from pathlib import Path

import pytest

from repro.protocol import records
from repro.protocol.flight_record import FlightRecord
from repro.protocol.io import append_json, write_json
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from tests.support import NEWEST, OLDEST, ROOT, finding, repro, run, write_case
from tests.synthetic import GPUS, LAPTOP, keep_run, prepare, verdict_of

pytestmark = [pytest.mark.stack, pytest.mark.xdist_group("flight")]
SCENARIOS = ["slow-import", "healthy", "absent", "crossed", "different", "sizes"]
EVERYONE = "number 2 of the group of ranks 0-2"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    plan = make_plan(RunOptions(str(write_case(folder / "case.yaml", stack=NEWEST))), LAPTOP)
    python = plan.variants[0].resolved_stack.installed_in_venv(print).interpreter.path
    command = [python, Path(__file__).with_name("stalling_ranks.py"), folder, *SCENARIOS]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=300)
    return folder


def stalled(dumps, scenario, asleep=(), synchronizing=(), without=(), busy=True):
    """Plan a run at scale full whose ranks stalled with the scenario's dumps. With `busy`, they spun as in NCCL."""
    keys = {"variants": {"only": {}}, "invariants": [], "gpus_per_node": 3, "bug": {"hangs": True}}
    plan, launch = prepare({"scale": "full"}, GPUS, **keys), Path("records/only/values")
    shutil.copytree(dumps / scenario, launch, dirs_exist_ok=True)
    write_json(launch / records.LAUNCH, records.LaunchRecord("stalled", "no progress for 600 s", busy=busy))
    for rank in range(3):
        folder = records.rank_folder(launch, rank)
        append_json(folder / records.EVENTS, records.Event(0, 1, "main", "backward", 2))
        write_json(folder / records.ASLEEP, 590 if rank in asleep else 0.5)
        path = folder / f"flight-record-{rank}.json"
        if rank in synchronizing:
            write_json(path, json.loads(path.read_text()) | {"source": "return torch._C._cuda_synchronize()"})
        if rank in without:
            path.unlink()
    return plan


def diagnosis(plan):
    verdict = verdict_of(plan)
    failure = verdict["failures"]["only"]
    assert verdict["status"] == {"hang": "reproduced", "timeout": "inconclusive"}[failure["kind"]]
    assert (failure["flight_recorder"] or "") in finding(verdict, "only", "completes")["summary"]
    return failure["kind"], failure["absent_ranks"], failure["flight_recorder"]


def test_a_rank_that_sleeps_while_the_others_spin_is_a_hang(dumps):
    plan = stalled(dumps, "absent", asleep=[2])

    kind, absent, summary = diagnosis(plan)

    assert (kind, absent, verdict_of(plan)["failures"]["only"]["rank"]) == ("hang", [2], 2)
    assert summary.startswith("ranks 0 and 1 began all_reduce of 4 Float at stalling_ranks.py:")
    assert f"{EVERYONE}, but rank 2 did not join and slept at stalling_ranks.py:" in summary


def test_only_the_lines_of_the_collectives_are_lost_if_torch_takes_too_long_to_look_them_up(dumps):
    kind, absent, summary = diagnosis(stalled(dumps, "slow-import", asleep=[2]))
    assert (kind, absent, summary.startswith(f"ranks 0 and 1 began all_reduce of 4 Float, {EVERYONE}")) == (
        "hang",
        [2],
        True,
    )


def test_a_rank_that_still_works_is_named_and_decides_nothing(dumps):
    kind, absent, summary = diagnosis(stalled(dumps, "absent", synchronizing=[0, 1, 2]))
    assert (kind, absent, "rank 2 did not join and kept working" in summary) == ("timeout", [2], True)


@pytest.mark.parametrize(
    ("ended_at", "kind", "says"),
    [(1, "hang", "had ended"), (1e12, "timeout", "left no record"), (None, "timeout", "left no record")],
)
def test_a_rank_with_no_dump_is_absent_only_if_it_ended_before_the_stall(dumps, ended_at, kind, says):
    plan = stalled(dumps, "absent", without=[2])
    if ended_at:
        write_json(Path("records/only/values/rank-2", records.EXIT), records.Exit(ended_at, 0))
        write_json(Path("records/only/values/rank-2", records.OUTCOME), records.Outcome(1))
    assert (diagnosis(plan)[0], says in diagnosis(plan)[2]) == (kind, True)


@pytest.mark.parametrize(("synchronizing", "kind"), [([0, 1, 2], "hang"), ([0, 2], "timeout")])
def test_ranks_in_two_groups_are_in_a_deadlock_only_if_none_of_them_can_go_on(dumps, synchronizing, kind):
    diagnosed, absent, summary = diagnosis(stalled(dumps, "crossed", synchronizing=synchronizing))

    assert (diagnosed, absent) == (kind, [0, 1])
    assert "ranks 0 and 2 began all_reduce" in summary
    assert "rank 1 began broadcast" in summary


@pytest.mark.parametrize(
    ("scenario", "first", "second"),
    [("different", "all_reduce of 4 Float", "broadcast of 4 Float"), ("sizes", "broadcast of 4", "broadcast of 8")],
)
def test_collectives_that_differ_are_a_hang_however_busy_the_ranks_are(dumps, scenario, first, second):
    kind, _, summary = diagnosis(stalled(dumps, scenario))

    assert kind == "hang"
    assert summary.startswith(f"the collectives of the group of ranks 0-2 differ: number 2 is {first}")
    assert f"and {second}" in summary


def test_a_collective_that_every_rank_joined_points_to_the_network(dumps):
    plan, launch = stalled(dumps, "absent", asleep=[0, 1, 2], busy=False), Path("records/only/values")
    joined = json.loads((launch / "rank-1/flight-record-1.json").read_text())
    write_json(launch / "rank-2/flight-record-2.json", joined | {"rank": 2})

    kind, absent, summary = diagnosis(plan)

    assert (kind, absent, summary.endswith("although every rank joined")) == ("timeout", [], True)


def test_a_group_with_sends_may_be_numbered_unevenly_and_decides_nothing(dumps):
    plan, path = stalled(dumps, "different"), Path("records/only/values/rank-0/flight-record-0.json")
    record = json.loads(path.read_text())
    record["collectives"][0]["is_point_to_point"] = True
    write_json(path, record)
    assert diagnosis(plan)[0] == "timeout"


def test_a_stall_outside_any_collective_has_no_diagnosis(dumps):
    assert diagnosis(stalled(dumps, "healthy", asleep=[2])) == ("timeout", [], None)


def test_a_bundle_keeps_the_diagnosis_and_no_pickle(dumps):
    folder = keep_run(stalled(dumps, "absent", asleep=[2]))
    dump = pickle.loads((folder / "records/only/values/rank-0/nccl_trace_rank_0").read_bytes())
    assert [entry["profiling_name"] for entry in dump["entries"]] == 2 * ["gloo:all_reduce"]

    assert repro("bundle", folder).returncode == 0

    assert "rank 2 did not join" in " ".join(repro("judge", "run.tar.gz").stdout.split())
    assert "nccl_trace" not in subprocess.run(["tar", "-tf", "run.tar.gz"], capture_output=True, text=True).stdout


def test_the_dump_of_the_oldest_torchs_nccl_backend_is_read():
    Path("script.py").write_text("""
import json, pickle, torch, torch.distributed as dist
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(2, 3, device="cuda"))
dist.broadcast(torch.ones(5, device="cuda").half(), 0, group=dist.new_group([0, 1]))
print("dump:", json.dumps(pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())))
""")
    memory = [{"check": "peak_memory", "max": "1 GB"}]
    keys = {"model": None, "flags": None, "script": {"file": "script.py"}, "variants": {"only": {}}, "gpus_per_node": 4}
    run(write_case(**keys, stack=OLDEST, invariants=memory, env={"TORCH_NCCL_TRACE_BUFFER_SIZE": "10"}))

    printed = Path("out/records/only/memory/rank-0/output.log").read_text().partition("dump:")[2]
    record = FlightRecord.from_dump(0, json.loads(printed.partition("\n")[0]))
    assert (record.groups["1"], record.is_whole) == ([0, 1], True)
    assert [astuple(entry)[:5] for entry in record.collectives] == [
        ("0", 1, "all_reduce", "6 Float", "script.py:4"),
        ("1", 1, "broadcast", "5 Half", "script.py:5"),
    ]
