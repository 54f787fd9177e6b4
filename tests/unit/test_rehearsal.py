"""What `--rehearse` plans, and what it says of the records."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from repro.launch.base import InImage, launcher_of
from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.scheduler import request_for
from repro.utils.errors import BadInput
from repro.verdict.judge import judge
from tests.support import ROOT, repro, write_site
from tests.synthetic import GPUS, LAPTOP, Training, keep_run, prepare, verdict_of, write_pass

SLURM = ROOT / "sites" / "slurm.yaml"


def first_request(options):
    plan = make_plan(options, LAPTOP)
    return request_for(plan, *plan.launches[0], Path("records"), InImage("registry.example/repro:1", "key"))


@pytest.mark.parametrize("case", ["thunder-866", "thunder-1176", "pytorch-162338"])
def test_the_plan_is_that_of_full_but_for_the_gpus_and_the_models_size(case):
    real, rehearsed = (make_plan(RunOptions(case, "full", rehearse=flag), GPUS).rechecked() for flag in (False, True))

    assert [planned.resolved_stack for planned in real.variants] == [plan.resolved_stack for plan in rehearsed.variants]
    for (_, launch), (_, stand_in) in zip(real.launches, rehearsed.launches, strict=True):
        assert stand_in.job.virtual_gpu.computing_devices >= stand_in.job.processes == launch.job.ranks
        model = replace(stand_in.job.model, config=launch.job.model.config)
        differences = {"virtual_gpu": None, "rehearses": False, "calibrate_up_to": launch.job.calibrate_up_to}
        assert replace(stand_in.job, model=model, **differences) == launch.job


def test_under_slurm_it_asks_for_no_gpus_and_takes_its_own_partition():
    requests = [first_request(RunOptions("thunder-866", "full", SLURM, 2, rehearse=flag)) for flag in (False, True)]
    real, rehearsed = (launcher_of(request.site).commands(request) for request in requests)

    assert ("--gres=gpu:8" in real, "--partition=cpu" in real) == (True, False)
    assert ("--gres" in rehearsed, "--nodes=2" in rehearsed) == (False, True)
    assert rehearsed.index("--partition=gpu") < rehearsed.index("--partition=cpu")


@pytest.mark.parametrize(
    ("site", "nodes", "reason"),
    [
        ({"launcher": "slurm", "gpus_per_node": 0}, 2, None),
        ({"launcher": "slurm", "gpus_per_node": 4}, 1, "scale full needs 8 GPUs"),
        ({}, 2, "scale full needs several nodes"),
        ({"runtime": "docker"}, 8, "64 ranks do not fit"),
    ],
)
def test_it_is_refused_where_the_real_run_would_be(site, nodes, reason):
    plan = make_plan(RunOptions("thunder-866", site=write_site(**site), nodes=nodes, rehearse=True), LAPTOP)
    assert plan.skip_reason.startswith(reason) if reason else plan.skip_reason is None


def test_it_takes_no_other_scale():
    with pytest.raises(BadInput, match="cannot go with --scale cpu"):
        make_plan(RunOptions("thunder-866", "cpu", rehearse=True), LAPTOP)


@pytest.mark.parametrize(
    ("site", "nodes", "is_kept"),
    [({"launcher": "slurm"}, 2, True), ({"launcher": "slurm"}, 1, False), ({"gpus_per_node": 16}, 2, False)],
)
def test_the_sites_interface_reaches_only_a_container_that_has_the_machines_network(site, nodes, is_kept):
    env = {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0"}
    request = first_request(RunOptions("thunder-866", "full", write_site(runtime="docker", env=env, **site), nodes))
    assert [name in request.variables_of(0) for name in env] == [is_kept, is_kept]


def rehearsed(devices=(0, 1), **keys):
    """Write the records of a rehearsal in which the second variant's losses are far off."""
    plan = prepare({"rehearse": True}, **keys)
    for name, training in (("first", Training()), ("second", Training(losses=[5.5, 9, 9]))):
        write_pass(launch := Path("records", name, "values"), training, "main", 2)
        for rank, device in enumerate(devices):
            environment = records.RankEnvironment("3.10", {"nvfuser_cu121": "0.2"}, "H100", device_index=device)
            write_json(records.rank_folder(launch, rank) / records.ENVIRONMENT, environment)
    return plan


def test_values_that_differ_give_no_verdict():
    plan = rehearsed(bug={"violates": ["loss"]})

    verdict = verdict_of(plan)

    assert (verdict["status"], verdict["as_expected"], verdict["cause"]) == ("inconclusive", False, None)
    assert {(finding["check"], finding["result"]) for finding in verdict["findings"]} == {("completes", "held")}
    assert (verdict["rehearsal"]["ok"], judge(plan.run_spec(), Path("records")).exit_code) == (True, 0)


def test_no_test_of_its_junit_passes_and_its_bundle_is_rerun_as_a_rehearsal():
    folder = keep_run(rehearsed(devices=(0, 1)))
    (folder / "records/first/values/rank-1/main/steps.jsonl").write_text("")
    repro("bundle", folder)

    suite = ElementTree.fromstring(repro("report", "run.tar.gz", "--format=junit").stdout)[0]

    properties = {entry.get("name"): entry.get("value") for entry in suite.iter("property")}
    assert (suite.get("tests"), suite.get("skipped"), properties["rehearsal"]) == ("2", "2", "failed")
    assert properties["rerun"].endswith("--rehearse")


def test_two_ranks_on_one_device_fail_it():
    rehearsal = verdict_of(rehearsed(devices=(0, 0)))["rehearsal"]
    assert (rehearsal["ok"], "took the devices [0, 0]" in rehearsal["problems"][0]) == (False, True)


def test_a_damaged_record_fails_it():
    plan = rehearsed()
    Path("records/second/values/rank-1/main/steps.jsonl").write_text("")
    assert "steps.jsonl of second is damaged" in verdict_of(plan)["rehearsal"]["problems"][0]


@pytest.mark.parametrize(
    ("error", "phase", "code"),
    [
        ("KeyError: 'w'", "forward", 0),
        ("OSError", "forward", 3),
        ("KeyError", "import", 3),
        ("KeyError: DefaultCPUAllocator: can't allocate memory", "forward", 3),
    ],
)
def test_only_the_reported_failure_in_training_is_no_problem(error, phase, code):
    plan, launch = rehearsed(bug={"error": "KeyError"}), Path("records/second/values")
    (launch / "rank-1/main" / records.SUMMARY).unlink()
    write_json(launch / records.LAUNCH, records.LaunchRecord("exited", code=1))
    append_json(launch / "rank-1" / records.EVENTS, records.Event(0, 1, "main", phase, 1))
    write_json(launch / "rank-1" / records.OUTCOME, records.Outcome(1, error))

    verdict = judge(plan.run_spec(), Path("records"))

    assert (verdict.status, verdict.exit_code, verdict.findings[1].result) == ("inconclusive", code, "inconclusive")
