"""How probes are cached and told apart, and the cases that shrink tries."""

import zipfile
from itertools import product
from pathlib import Path

import pytest

from repro.protocol import records
from repro.protocol.io import write_json
from repro.report.markdown import bisected_text
from repro.run import folder as layout
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.prepare import save_plan
from repro.search.bisect import Bisected, Probed
from repro.search.dimensions import case_at, dimensions_of
from repro.search.expanded_case import expand_case, write_expanded
from repro.search.probe import Prober
from repro.stack.pin_sources import local_pin
from repro.utils.redact import Redactor
from repro.verdict.judge import judge
from tests.synthetic import GPUS, LAPTOP, Training, prepare, tensors, write_pass


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))


def test_a_wheel_is_pinned_by_its_content():
    def pin(source):
        with zipfile.ZipFile("a_b-1.0+git3-py3-none-any.whl", "w") as wheel:
            wheel.writestr("a_b.py", source)
            wheel.writestr("a_b-1.0+git3.dist-info/METADATA", "Name: a-b\nVersion: 1.0+git3\n")
        return local_pin(Path(wheel.filename), print)

    first, second, again = pin("1"), pin("2"), pin("1")

    assert first == again != second and first.startswith("a-b==1.0+git3.local.")


def runner(outcomes):
    """Writes records as a run would: the second variant is the next of `outcomes`."""

    def run(plan, folder):
        save_plan(plan, folder)
        for planned, training in zip(plan.variants, [Training(), outcomes.pop(0)], strict=True):
            launch = folder / "records" / planned.variant.name / "values"
            write_json(launch / records.JOB, planned.launches[0].job)
            write_json(launch / records.LAUNCH, records.LaunchRecord("exited", code=0))
            if training:
                write_pass(launch, training, "main", 2)
        write_json(folder / layout.VERDICT, {})

    return run


def test_a_probe_is_cached_once_it_is_decided_and_another_cause_is_another_failure(monkeypatch):
    prepare(bug={"violates": ["loss"]})
    wrong = [9.0, 9.0, 9.0]
    outcomes = [Training(losses=wrong), Training(losses=wrong, start=tensors(7, 0.02)), Training(), None, Training()]
    plans = [make_plan(RunOptions("case.yaml", pins=[f"torch==2.{n}"]), LAPTOP) for n in range(4)]

    searches = [
        [(result.outcome, result.cached) for result in map(Prober(runner(outcomes), print), plans)] for _ in range(2)
    ]

    assert searches[0] == [("shows", False), ("differs", False), ("passes", False), ("unknown", False)]
    assert searches[1] == [("shows", True), ("differs", True), ("passes", True), ("passes", False)]
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert Prober(runner([Training()]), print)(plans[0]).outcome == "passes"


@pytest.mark.parametrize("machine", [LAPTOP, GPUS])
@pytest.mark.parametrize("model", ["Gemma-2-2b", "Mixtral-8x7B-v0.1", "falcon-7b"])
def test_every_smaller_case_is_valid_and_the_largest_is_the_case_itself(model, machine):
    flags = {"distributed_mode": "fsdp", "max_iters": 3, "warmup_iters": 2, "global_batch_size": 8, "block_size": 64}
    second = {"flags": {"compile": "thunder_jit_inductor"}, "env": {"A": "1"}}
    keys = {"model": model, "flags": flags, "stack": "2026-07", "config": {"padded_vocab_size": 1001}}
    keys["invariants"] = ["weights", {"check": "loss", "atol": 0.1}]
    plan = prepare(machine=machine, variants={"first": {}, "second": second, "third": {}}, **keys)
    for name, losses in (("first", [1, 1, 1]), ("second", [2, 2, 2]), ("third", [1, 1, 1])):
        write_pass(Path("records", name, "values"), Training(losses=losses), "main", 2)
    case, variants = expand_case(plan, judge(plan.run_spec(), Path("records")))
    dimensions = dimensions_of(case, variants, plan)
    start = {dimension.name: len(dimension.smaller) for dimension in dimensions}

    def jobs(point):
        write_expanded(case_at(point, case, dimensions), variants, Path("small.yaml"), [])
        return [planned.launches[0].job for planned in make_plan(RunOptions("small.yaml"), machine).variants]

    assert case["bug"]["violates"] == [{"check": "loss", "variant": "second"}]
    whole, least = jobs(start), jobs(dict.fromkeys(start, 0))
    for ours, theirs in zip(whole, (planned.launches[0].job for planned in variants), strict=True):
        assert (ours.model, ours.training, ours.compiler) == (theirs.model, theirs.training, theirs.compiler)
    assert (least[1].ranks, least[1].training.steps, least[1].model.config["n_layer"]) == (1, 1, 1)
    for dimension, choice in product(dimensions, range(2)):
        assert (
            choice >= len(dimension.smaller)
            or jobs(start | {dimension.name: choice}) != whole
            or dimension.name == "env.A"
        )


def test_a_bisect_is_posted_without_secrets_or_home_folders():
    probe = Probed("1", None, "unknown", "/home/someone/x " + "y" * 378 + " hidden-1234", None, False)
    result = Bisected(1, "case", "cpu", "torch", "undecided", None, None, None, None, [], [probe])
    text = bisected_text(result, "repro bisect /home/someone/case.yaml", Redactor("env: {HF_TOKEN: hidden-1234}"))
    assert "undecided: " in text and "someone" not in text and "hidd" not in text
