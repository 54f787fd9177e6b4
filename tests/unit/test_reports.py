"""Markdown and JUnit reports, and the suite, called from Python."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.report import markdown
from repro.run.options import RunOptions
from repro.suite import run_all
from repro.utils.text import printable
from tests.hostile import MARKUP
from tests.rendered import ACTED_ON, inlines, report, shown
from tests.support import gpu_run, write_case
from tests.synthetic import Training, keep_run, make_run, prepare, write_pass


def outcomes(folder):
    suite = ElementTree.fromstring(report(folder, "junit")).find("testsuite")
    tests = {
        (test.get("classname"), test.get("name")): next((child.tag for child in test), None)
        for test in suite.iter("testcase")
    }
    counts = [int(suite.get(name)) for name in ("tests", "failures", "skipped")]
    assert counts == [len(tests), *(list(tests.values()).count(name) for name in ("failure", "skipped"))]
    return tests


def test_markdown_of_a_gpu_run_has_measured_beside_reported_and_the_real_versions():
    text = report(gpu_run("thunder-1176"), "markdown")
    assert "| stablecode-8k/fsdp2-thunder | 35.21 | 37.79 | held | yes | 56.69 | violated | -37.88% |" in text
    assert any(re.match(r"Python 3.12.3, torch 2.11.0, .*nvfuser.* on NVIDIA H200", line) for line in shown(text))
    assert "The case</summary>" not in text, "the reader has a shipped one"


@given(st.lists(st.sampled_from([*MARKUP.split(), *" \\|`()\"'.:-\n\x1b"]) | st.text(max_size=4)).map("".join))
def test_any_text_shows_in_markdown_as_itself(words):
    wanted, text = " ".join(printable(words).split()), markdown.escape(words)
    for document, lead in ((f"A {text}", "A "), (markdown.table(["h"], [[text]]), "")):
        children = inlines(document)[-1]
        assert "".join(token.content for token in children) == (lead + wanted).strip()
        assert {token.type for token in children} <= {"text", "code_inline"}
        assert not any(ACTED_ON.search(token.content) for token in children if token.type == "text")


def test_junit_has_a_test_for_each_finding():
    folder = make_run(second=Training(losses=[5.5, 9, 9]))
    Path("run/records/second/values/rank-1/main/gradients.npz").unlink()
    tests = outcomes(folder)
    assert tests == {
        ("case.first", "completes"): None,
        ("case.second", "completes"): None,
        ("case.second", "weight_shapes"): None,
        ("case.second", "weights"): None,
        ("case.second", "loss"): "failure",
        ("case.second", "gradients"): "skipped",
    }


@pytest.mark.parametrize(
    ("bug", "outcome"),
    [(None, None), ({"violates": ["loss"]}, "skipped"), ({"violates": ["loss"], "shows_at": ["cpu"]}, "failure")],
)
def test_junit_is_all_green_only_where_a_pass_is_the_expected_answer(bug, outcome):
    tests = outcomes(make_run(second=Training(), bug=bug))
    assert tests.pop(("case.second", "loss")) == outcome
    assert set(tests.values()) == {None}


def replace_training(monkeypatch, runs):
    """Make a case's run copy the folder that `runs` has for its name, and interrupt the run of any other case."""

    def copy_run(plan, folder):
        if plan.loaded.name not in runs:
            raise KeyboardInterrupt
        shutil.copytree(runs[plan.loaded.name], folder, dirs_exist_ok=True)

    monkeypatch.setattr("repro.pipeline.PREPARATION", ())
    monkeypatch.setattr(
        "repro.pipeline.Scheduler", lambda plan, folder, display: SimpleNamespace(run=lambda: copy_run(plan, folder))
    )


def test_all_cases_cut_short_are_not_reported_as_a_pass(monkeypatch):
    replace_training(monkeypatch, {"a": make_run(second=Training())})

    with pytest.raises(KeyboardInterrupt):
        run_all([RunOptions(str(write_case(f"{name}.yaml"))) for name in "abc"], Path("out"))

    assert shown(Path("out/report.md").read_text())[0] == "1 as expected, 2 undecided."
    assert [suite.get("name") for suite in ElementTree.parse("out/junit.xml").getroot()][1:] == ["b", "c"]


def test_a_fault_in_the_charts_figures_leaves_the_verdict(monkeypatch, capsys):
    replace_training(monkeypatch, {"a": make_run(second=Training())})
    monkeypatch.setattr("repro.run.folder.details_of", lambda cells: 1 / 0)

    suite = run_all([RunOptions(str(write_case("a.yaml")))], Path("out"))

    assert (suite.summary.exit_code, json.loads(Path("out/a/verdict.json").read_text())["as_expected"]) == (0, True)
    assert "not every report was written: ZeroDivisionError" in capsys.readouterr().err


def test_a_matrix_names_every_variant_that_is_violated():
    plan = prepare(matrix={"a": {}, "b": {"flags": {"n_layers": 2}}}, invariants=["loss"])
    for cell in "ab":
        write_pass(Path("records", cell, "first/values"), Training(), "main", 2)
        write_pass(Path("records", cell, "second/values"), Training(losses=[5.5, 9, 9]), "main", 2)
    assert any(line.startswith("a/second, b/second: at step 2") for line in shown(report(keep_run(plan), "markdown")))


def test_a_suite_with_fixed_applies_each_fix_and_skips_a_case_that_has_none(monkeypatch):
    replace_training(monkeypatch, {})
    cases = [write_case("none.yaml"), write_case("b.yaml", bug={"violates": ["loss"], "fixed_in": ["litgpt==0.4.11"]})]

    with pytest.raises(KeyboardInterrupt):
        run_all([RunOptions(str(case), fixed=True) for case in cases], Path("out"))

    rows = json.loads(Path("out/summary.json").read_text())["cases"]
    assert ([row["status"] for row in rows], rows[0]["reason"]) == (["skipped", "inconclusive"], "it has no fixed_in")
    assert json.loads(Path("out/b/run.json").read_text())["options"]["fixed"]


def test_code_in_markdown_takes_whole_brackets_and_no_question_mark():
    assert markdown.escape("which date? it prints 'f(g(128.))', too!") == "which date? it prints '`f(g(128.))`', too!"
