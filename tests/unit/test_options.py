"""A run's options: the command line, the rerun line and `run.json` all follow from one declaration."""

import json
import shlex
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from repro.cli.commands import app
from repro.registry.scales import SCALES
from repro.report.formats import FORMATS
from repro.run import folder as layout
from repro.run.options import FLAGS, RerunOptions, RunOptions
from repro.verdict.judge import verdict_json_schema
from tests.support import write_case
from tests.synthetic import make_run

EVERY_OPTION = RerunOptions(
    case="my case.yaml",
    scale="cpu",
    site=Path("it's.yaml"),
    nodes=2,
    ranks_per_node=3,
    gpu="H200",
    pins=["torch==2.4.0", "litgpt==0.4.11"],
    cells=["a", "b"],
    fixed=True,
    image="an/image:1",
    inside="another/image:2",
    rehearse=True,
)
OF_A_SEARCH = "--scale --gpu --site --nodes --ranks-per-node --pin --cell --jobs"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("show", "--scale --gpu --site --nodes --ranks-per-node --pin --fixed --cell --image --rehearse --json"),
        ("run", f"{OF_A_SEARCH} --fixed --out --image --inside --rehearse --dry-run --json"),
        ("all", "--scale --site --fixed --out --jobs --json"),
        ("image", "--site --nodes --ranks-per-node --pin --fixed --cell --push --save --json"),
        ("doctor", "--site --rehearse --nodes --ranks-per-node --image --case --no-job --out --json"),
        ("bisect", f"{OF_A_SEARCH} --package --from --to --image --fresh --json"),
        ("probe", f"{OF_A_SEARCH} --fix --layers"),
        ("shrink", f"{OF_A_SEARCH} --out --budget --fresh --json"),
    ],
)
def test_a_command_has_its_flags_and_no_others(command, flags):
    parameters = get_command(app).commands[command].params
    assert {name for parameter in parameters for name in parameter.opts if name.startswith("-")} == set(flags.split())


@pytest.mark.parametrize(("command", "table"), [("run", SCALES), ("report", FORMATS)])
def test_choices_are_the_rows_of_their_table(command, table):
    assert "|".join(table) in invoke(command, "--help").stdout


def test_the_rerun_line_gives_back_every_option(monkeypatch):
    received = []
    monkeypatch.setattr("repro.cli.running.plan_from", lambda options: interrupt(received.append(options)))

    invoke(*shlex.split(EVERY_OPTION.arguments("cpu")))

    assert all(getattr(EVERY_OPTION, field.name) for field in fields(RerunOptions)), "this test lacks a new option"
    assert received == [RunOptions(**asdict(EVERY_OPTION))]


def test_changes_leave_out_where_a_case_runs():
    flags = {word for word in EVERY_OPTION.changes() if word.startswith("--")}
    where = {"--scale", "--site", "--image", "--inside", "--rehearse", "--jobs"}
    assert {flag.name for flag in FLAGS.values()} - flags == where


def test_run_json_stores_the_options_and_an_old_folder_gives_the_same_from_its_rerun_line():
    folder = make_run()
    run = layout.read_run(folder)
    of_format_1 = replace(EVERY_OPTION, rehearse=False)
    description = replace(run.description, rerun=of_format_1.arguments("cpu"))
    options = RunOptions(**asdict(EVERY_OPTION) | {"scale": None}, jobs=2, source=Path("unpacked.yaml"))

    layout.write_run_file(folder, run.question, description, options)

    data = json.loads((folder / layout.RUN).read_text())
    assert layout.read_run(folder).options == EVERY_OPTION
    assert data.pop("options").keys() == asdict(EVERY_OPTION).keys()
    (folder / layout.RUN).write_text(json.dumps(data))
    assert layout.read_run(folder).options == of_format_1


def test_an_old_folder_with_an_unreadable_rerun_line_is_still_judged_and_reported():
    folder = make_run()
    data = json.loads((folder / layout.RUN).read_text())
    del data["options"]
    data["description"]["rerun"] = "run 'unclosed"
    (folder / layout.RUN).write_text(json.dumps(data))

    assert layout.read_run(folder).options is None
    assert invoke("report", folder).stdout.startswith("**")


@pytest.mark.parametrize("command", ["run", "all", "probe", "shrink", "bisect --package litgpt --from 1 --to 2"])
def test_an_interrupted_command_exits_130(command, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", "cache")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setattr("repro.suite.run_case", interrupt)
    monkeypatch.setattr("repro.pipeline.run_case", interrupt)
    monkeypatch.setattr("repro.search.bisect.over_versions", interrupt)
    assert invoke(*command.split(), write_case(bug={"violates": ["loss"]}), "--scale", "cpu").exit_code == 130


def test_the_verdicts_schema_is_printed():
    assert json.loads(invoke("schema", "--verdict").stdout) == verdict_json_schema()
