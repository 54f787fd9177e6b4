"""Cases with a workload or a script, as far as the host takes them."""

import json
from pathlib import Path

import pytest

from repro.cli.options import plan_from
from repro.run.options import RunOptions
from repro.utils.errors import BadInput
from tests.support import WORKLOAD, repro, write_case, write_workload_case


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"workload": "absent.py"}, "absent.py cannot be read"),
        ({"workload": "."}, "cannot travel"),
        ({"workload": "folder.py"}, "is not a file"),
        ({"workload": "half.py"}, "does not define make_batch(generator)"),
        ({"workload": "broken.py"}, "is not valid Python"),
        ({"workload": "latin.py"}, "is not UTF-8"),
        ({"workload": "large.py"}, "limit of 1 MiB"),
        ({"workload": "case.yaml"}, "a workload is a .py file"),
        ({"model": "Llama-3-8B"}, "'model' and 'workload' exclude each other"),
        ({"config": {"n_layer": 1}}, "'config' does not apply to a workload"),
        ({"flags": {"micro_batch_size": 2}}, "'micro_batch_size' does not apply to a workload"),
        ({"files": ["other/bug.py"]}, "two files are named bug.py"),
        ({"variants": {"a": {}, "b": {"workload": "other/bug.py"}}}, "two files are named bug.py"),
        ({"optimizer": {"momentum": 0.9}}, "momentum applies to sgd"),
        ({"optimizer": "adamx"}, "adam"),
        ({"workload": None, "script": "bug.py", "flags": None, "invariants": ["reload"]}, "write a workload"),
        ({"workload": None, "script": "bug.py", "invariants": []}, "'max_iters' does not apply to a script"),
        ({"workload": None, "model": "Llama-3-8B", "files": ["bug.py"]}, "'files' does not apply to a LitGPT model"),
    ],
)
def test_bad_input_names_its_line_and_its_cause(keys, words):
    for folder in ("other", "folder.py"):
        Path(folder).mkdir()
    files = {
        "half.py": b"def build_model(): ...",
        "broken.py": b"def (",
        "latin.py": b"# \xe9",
        "large.py": b"#" * 2**21,
    }
    for name, data in (files | {"other/bug.py": WORKLOAD.encode() + b"#"}).items():
        Path(name).write_bytes(data)

    with pytest.raises(BadInput, match=r"^case\.yaml:\d+: ") as error:
        plan_from(RunOptions(str(write_workload_case(**keys)), "cpu"))

    assert words in str(error.value)


def test_the_host_runs_none_of_it_and_needs_no_litgpt():
    stack = {"as_of": "2025-09-11", "packages": ["torch==2.8.0"]}
    case = write_workload_case(WORKLOAD + "open('ran', 'w')", stack=stack)

    assert repro("validate", case).stdout == "case.yaml: valid\n"
    assert json.loads(repro("show", case, "--json").stdout)["models"] == ["the workload bug.py, at its own size"]
    assert not Path("ran").exists()


def test_a_scripts_arguments_stay_as_they_were_typed():
    Path("train.py").write_text("")
    Path("case.yaml").write_text(
        "{title: t, stack: 2024-07, gpus_per_node: 3, variants: {a: {}}, invariants: [],"
        " script: {file: train.py, args: [--lr, 1e-3, 010, 1.10, true, $HOME]}}"
    )

    job = plan_from(RunOptions("case.yaml", "cpu")).variants[0].launches[0].job

    assert (job.ranks, job.model.arguments) == (3, ["--lr", "1e-3", "010", "1.10", "true", "$HOME"])


def test_all_skips_what_this_machine_cannot_decide_and_says_why():
    result = repro("all", "thunder-1176", "thunderfx-fsdp2-memory", "--scale", "cpu", "--out", "out")

    assert result.returncode == 3
    assert result.stdout.count("CPU ranks cannot decide this") == 2
    assert [row["status"] for row in json.loads(Path("out/summary.json").read_text())["cases"]] == ["skipped"] * 2


@pytest.mark.parametrize("cases", [["thunder-866", "absent"], ["thunder-866", "thunder-866.yaml"]])
def test_all_runs_nothing_on_bad_input(cases):
    write_case("thunder-866.yaml")
    assert (repro("all", *cases).returncode, Path("runs").exists()) == (2, False)
