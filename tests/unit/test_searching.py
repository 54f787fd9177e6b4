"""What bisect, probe, shrink and local pins do before any rank runs, and the cases that shrink tries."""

import zipfile
from itertools import product
from pathlib import Path

import pytest

from repro.protocol import records
from repro.protocol.io import write_json
from repro.report.searches import bisected_text
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.options import RunOptions
from repro.run.plan import make_plan
from repro.search.builds import Bisected, Probed
from repro.search.dimensions import at, dimensions_of
from repro.search.expanded_case import flattened, write_flat
from repro.search.probe import Prober
from repro.stack.local_wheel import local_pin
from repro.utils.redact import Redactor
from repro.verdict.judge import judge
from tests.support import ROOT, repro
from tests.synthetic import GPUS, LAPTOP, Training, prepare, tensors, write_pass

ENDS = ["--from", "1", "--to", "2"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["bisect", "thunder-2543"], 2, "give either"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "1"], 2, "give either"),
        (["bisect", "thunder-2543", "--package", "a b", *ENDS], 2, "not the name of a package"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "old", "--to", "2"], 2, "Invalid version"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "2.0", "--to", "2"], 2, "the same version"),
        (["bisect", "thunder-2543", "--image", "one:1"], 2, "two or more"),
        (["bisect", "thunder-2543", "--image", "one:1", "--image", "two:1"], 3, "does not answer"),
        (["bisect", "thunder-1176", "--scale", "cpu", "--package", "torch", *ENDS], 3, "CPU ranks cannot decide"),
        (["shrink", "thunder-1176", "--scale", "cpu"], 3, "nothing to shrink"),
        (["shrink", "thunder-2543", "--out", ROOT / "cases" / "thunder-866.yaml"], 2, "never overwritten"),
        (["probe", "thunder-1176", "--scale", "cpu"], 125, "CPU ranks cannot decide"),
        (["probe", "thunder-2543", "--layers", "2"], 128, "--layers applies to scale virtual-gpu"),
        (["probe", "no-such-case"], 128, "no case"),
        (["probe", "thunder-2543", "--scale", "large"], 128, "Invalid value"),
        (["probe", "thunderfx-fsdp2-memory"], 128, "needs a `bug`"),
        (["run", "thunder-2543", "--pin", "."], 2, "no pyproject.toml"),
        (["run", "thunder-2543", "--pin", "a-1-py3-none-any.whl"], 2, "there is no"),
        (["run", "thunder-2543", "--pin", ROOT / "README.md"], 2, "neither a folder nor a valid wheel"),
        (["run", "thunder-2543", "--pin", "torch==1+local.0123456789ax"], 3, "was never published"),
        (["run", "thunder-2543", "--inside", "one:1", "--fixed"], 2, "takes no pins"),
    ],
)
def test_what_cannot_be_searched_is_named(arguments, code, message):
    result = repro(*arguments)
    assert (result.returncode, message in " ".join((result.stdout + result.stderr).split())) == (code, True)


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
        layout.write_run(folder, layout.RunFile(1, plan.question(), describe(plan)))
        for each, training in zip(plan.variants, [Training(), outcomes.pop(0)], strict=True):
            launch = folder / "records" / each.variant.name / "values"
            write_json(launch / records.JOB, each.launches[0].job)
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

    searches = [[(e.outcome, e.cached) for e in map(Prober(runner(outcomes), print), plans)] for _ in range(2)]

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
    flat, planned = flattened(plan, judge(plan.question(), Path("records")))
    dimensions = dimensions_of(flat, planned, plan)
    start = {each.name: len(each.smaller) for each in dimensions}

    def jobs(point):
        write_flat(at(point, flat, dimensions), planned, Path("small.yaml"), [])
        return [each.launches[0].job for each in make_plan(RunOptions("small.yaml"), machine).variants]

    assert flat["bug"]["violates"] == [{"check": "loss", "variant": "second"}]
    whole, least = jobs(start), jobs(dict.fromkeys(start, 0))
    for ours, theirs in zip(whole, (each.launches[0].job for each in planned), strict=True):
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
    found = Bisected(1, "case", "cpu", "torch", "undecided", None, None, None, None, [], [probe])
    text = bisected_text(found, "repro bisect /home/someone/case.yaml", Redactor("env: {HF_TOKEN: hidden-1234}"))
    assert "undecided: " in text and "someone" not in text and "hidd" not in text
