import base64
import json
import math
import re
import shutil
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from repro.cli import corpus
from repro.report import markdown
from repro.report.formats import FORMATS
from repro.report.redacted import RedactedReport
from repro.run.folder import judge_folder
from repro.utils.text import printable
from tests.hostile import MARKUP, TENSOR, hostile_run
from tests.support import GPU_RUNS, gpu_run, repro, write_case
from tests.synthetic import Training, keep_run, make_run, prepare, tensors, write_pass

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
ACTED_ON = re.compile(r"[@#$_*<\[~`\\&]|://|www\.|:\w+:|(?i:\bgh-\d)")
"""Outside code, by GitHub's filters if not by Markdown."""
FILES = {"verdict.json", "report.txt", "report.md", "junit.xml", "report.html"}


def report(folder, name):
    return FORMATS[name].of_run(RedactedReport.of(judge_folder(Path(folder), detailed=True)))


def inlines(text):
    return [token.children for token in GITHUB.parse(text) if token.type == "inline"]


def shown(text):
    return ["".join(each.content for each in children) for children in inlines(text)]


def drawn_texts(page):
    charts = [base64.b64decode(each) for each in re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)]
    return [[each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")] for svg in charts]


def outcomes(folder):
    suite = ElementTree.fromstring(report(folder, "junit")).find("testsuite")
    found = {
        (e.get("classname"), e.get("name")): next((child.tag for child in e), None) for e in suite.iter("testcase")
    }
    counts = [int(suite.get(each)) for each in ("tests", "failures", "skipped")]
    assert counts == [len(found), *(list(found.values()).count(each) for each in ("failure", "skipped"))]
    return found


def test_markdown_has_the_answer_first_and_all_that_the_verdict_says():
    result = repro("report", make_run(bug={"violates": ["loss"]}))

    verdict, lines = json.loads(repro("judge", "run", "--json").stdout), shown(result.stdout)
    assert (result.returncode, lines[0]) == (0, f"Reproduced, as the case expects: {verdict['reason']}.")
    assert re.findall(r"^### (.*)", result.stdout, re.M) == [
        "Figures",
        "Cause",
        "What this rests on",
        "Versions",
        "Rerun",
    ]
    assert {each["summary"] for each in verdict["findings"]} | {verdict["cause"]["summary"]} <= set(lines)
    case, rerun = (each.content for each in GITHUB.parse(result.stdout) if each.type == "fence")
    assert (case, rerun) == (Path("run/case.yaml").read_text(), "repro run case.yaml --scale cpu\n")


def test_markdown_of_a_gpu_run_has_measured_beside_reported_and_the_real_versions():
    text = report(gpu_run("thunder-1176"), "markdown")
    assert "| stablecode-8k/fsdp2-thunder | 35.21 | 37.79 | held | yes | 56.69 | violated | -37.88% |" in text
    assert any(re.match(r"Python 3.12.3, torch 2.11.0, .*nvfuser.* on NVIDIA H200", each) for each in shown(text))
    assert "The case</summary>" not in text, "the reader has a shipped one"


@given(st.lists(st.sampled_from([*MARKUP.split(), *" \\|`()\"'.:-\n\x1b"]) | st.text(max_size=4)).map("".join))
def test_any_text_shows_in_markdown_as_itself(words):
    wanted, text = " ".join(printable(words).split()), markdown.text(words)
    for document, lead in ((f"A {text}", "A "), (markdown.table(["h"], [[text]]), "")):
        children = inlines(document)[-1]
        assert "".join(each.content for each in children) == (lead + wanted).strip()
        assert {each.type for each in children} <= {"text", "code_inline"}
        assert not any(ACTED_ON.search(each.content) for each in children if each.type == "text")


def test_titles_errors_and_tensor_names_stay_text():
    folder = hostile_run()
    text, page = report(folder, "markdown"), report(folder, "html")
    suite = ElementTree.fromstring(report(folder, "junit"))

    for words in (f"case: {MARKUP}", TENSOR, f"ValueError: {MARKUP}"):
        assert any(words in each for each in shown(text))
    raw = {each.content.strip() for each in GITHUB.parse(text) if each.type == "html_block"}
    assert raw == {"</details>", *(f"<details><summary>{each}</summary>" for each in ("Traceback", "The case"))}
    assert {each.type for line in inlines(text) for each in line} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert suite.find(".//property[@name='title']").get("value").startswith(MARKUP)
    assert [any(words in each.get("message") for each in suite.iter("failure")) for words in (MARKUP, TENSOR)] == [1, 1]
    assert not re.search(r"<script|<img src=x|<b>|href=.javascript", page)
    assert any(TENSOR.removesuffix(".weight") in each for each in drawn_texts(page))
    assert "\x1b" not in text + page


@pytest.mark.parametrize("name", FORMATS)
def test_no_secret_and_no_home_folder_is_posted(name, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "ours<&>1234")
    folder = make_run(title="/home/someone/x ours<&>1234 theirs-1234", env={"HF_TOKEN": "theirs-1234"})
    assert not re.search("someone|1234", report(folder, name))


def test_a_case_whose_secret_cannot_be_taken_out_is_left_out():
    folder = make_run()
    with Path("run/case.yaml").open("a") as file:
        file.write('env: {HF_TOKEN: "hidden\\x2d1234"}\n')
    assert "hidden" not in report(folder, "markdown") + report(folder, "html")


def test_junit_has_a_test_for_each_finding():
    folder = make_run(second=Training(losses=[5.5, 9, 9]))
    Path("run/records/second/values/rank-1/main/gradients.npz").unlink()
    found = outcomes(folder)
    assert found == {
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
    found = outcomes(make_run(second=Training(), bug=bug))
    assert found.pop(("case.second", "loss")) == outcome
    assert set(found.values()) == {None}


def test_the_charts_have_the_findings_own_figures_and_place_the_fault():
    wrong = tensors(3, 1) | {"norm.weight": tensors(3, 1)["norm.weight"] * 3}
    second = Training(losses=[5.5, 5.4, 9], later_gradients={2: wrong})
    judged = judge_folder(make_run(first=Training(precise=Training()), second=second), detailed=True)

    (course,), found = judged.details.courses, {each.check: each for each in judged.verdict.findings}
    assert course.losses == {"first": [5.5, 5.4, 5.3], "second": [5.5, 5.4, 9]}
    for check, step in (("gradients", 2), ("loss", 3)):
        assert [n for n, share in course.shares[check].items() if share > 1] == [found[check].step] == [step]
        assert course.shares[check][step] == pytest.approx(found[check].value / found[check].limit)
    past = [(layer, n) for layer, steps in course.departures["gradients"].items() for n in steps if steps[n] > 1]
    assert past == [("norm", 2)]
    assert "First past the limit at step 2: norm." in report("run", "html")


def test_values_that_are_not_finite_are_drawn_past_the_limit():
    page = report(make_run(second=Training(losses=[5.5, float("nan"), float("inf")])), "html")
    assert "not finite at step 2" in drawn_texts(page)[0]
    assert "First past the limit at step 2: loss." in page


def test_memory_is_stacked_by_kind_with_reported_beside_measured():
    charts = drawn_texts(report(gpu_run("thunder-1176"), "html"))
    assert len(charts) == 4
    assert {"saved for backward", "reported", "35.21", "56.69", "~34.93"} <= set(charts[0])
    assert "OOM" in charts[1]


@pytest.mark.parametrize("run", sorted(path.name.removesuffix(".tar.gz") for path in GPU_RUNS.iterdir()))
def test_stored_gpu_runs_are_reported_in_every_format(run):
    folder = gpu_run(run)
    status = judge_folder(folder).verdict.status
    for name in FORMATS:
        assert status.replace("_", " ") in report(folder, name).lower()


def test_every_run_folder_and_bundle_has_them_all():
    repro("run", write_case(), "--scale", "full", "--out", "out")
    repro("bundle", "out")

    assert {each.name for each in Path("out").iterdir()} >= FILES
    with tarfile.open("out.tar.gz") as archive:
        assert {each.removeprefix("bundle/") for each in archive.getnames()} >= FILES
    assert repro("report", "out").stdout == Path("out/report.md").read_text()
    assert repro("report", "out.tar.gz").stdout.startswith("**Inconclusive**")


def test_out_picks_the_format_and_overwrites_nothing():
    folder = make_run()
    assert [repro("report", folder, "--out", "a.xml").returncode for _ in range(2)] == [0, 2]
    assert ElementTree.parse("a.xml").getroot().tag == "testsuites"
    assert "not a run folder" in repro("report", ".").stderr


def test_a_report_that_cannot_be_drawn_leaves_the_verdict():
    Path("matplotlib.py").write_text("raise ImportError('broken')")
    result = repro("run", "thunder-1176", "--scale", "cpu", "--json", "--out", "out", PYTHONPATH=str(Path.cwd()))
    assert (result.returncode, json.loads(result.stdout)["status"]) == (3, "inconclusive")
    assert "not every report was written" in result.stderr


def test_the_folder_of_all_cases_has_an_index_a_table_and_one_junit_file():
    repro(
        "all",
        "thunder-1176",
        write_case("a <b>.yaml"),
        *("--scale", "cpu", "--out", "out"),
        UV_OFFLINE="1",
        UV_CACHE_DIR=str(Path("none").resolve()),
        REPRO_CACHE_DIR="cache",
    )

    assert 'href="./a%20%3Cb%3E/report.html">a &lt;b&gt;</a>' in Path("out/index.html").read_text()
    assert shown(Path("out/report.md").read_text())[0] == "1 undecided, 1 skipped."
    assert [each.get("name") for each in ElementTree.parse("out/junit.xml").getroot()] == ["thunder-1176", "a <b>"]
    assert repro("report", "out", "--format", "html").stdout == Path("out/index.html").read_text()
    shutil.rmtree("out/a <b>")
    assert "has lost the run folder of" in repro("report", "out").stderr


def test_all_cases_cut_short_are_not_reported_as_a_pass(monkeypatch):
    passed = make_run(second=Training())

    def first_only(plan, folder, display):
        if plan.loaded.name != "a":
            raise KeyboardInterrupt
        shutil.copytree(passed, folder, dirs_exist_ok=True)

    monkeypatch.setattr("repro.run.prepare.execute", first_only)
    with pytest.raises(typer.Exit):
        corpus.run_all([str(write_case(f"{each}.yaml")) for each in "abc"], out=Path("out"))

    assert shown(Path("out/report.md").read_text())[0] == "1 as expected, 2 undecided."
    assert [each.get("name") for each in ElementTree.parse("out/junit.xml").getroot()][1:] == ["b", "c"]


def test_a_fault_in_the_charts_figures_leaves_the_verdict(monkeypatch, capsys):
    made = make_run(second=Training())
    monkeypatch.setattr(
        "repro.run.prepare.execute", lambda plan, folder, _: shutil.copytree(made, folder, dirs_exist_ok=True)
    )
    monkeypatch.setattr("repro.run.folder.details_of", lambda cells: 1 / 0)

    with pytest.raises(typer.Exit) as ending:
        corpus.run_all([str(write_case("a.yaml"))], out=Path("out"))

    assert (ending.value.exit_code, json.loads(Path("out/a/verdict.json").read_text())["as_expected"]) == (0, True)
    assert "not every report was written: ZeroDivisionError" in capsys.readouterr().err


def test_a_chart_does_not_call_an_undecided_check_within_its_limit():
    page = report(make_run(first=Training(losses=[math.nan] * 3), second=Training(losses=[math.nan] * 3)), "html")
    assert "Inconclusive, whatever is drawn: loss." in page


def test_a_matrix_names_every_variant_that_is_violated():
    plan = prepare(matrix={"a": {}, "b": {"flags": {"n_layers": 2}}}, invariants=["loss"])
    for cell in "ab":
        write_pass(Path("records", cell, "first/values"), Training(), "main", 2)
        write_pass(Path("records", cell, "second/values"), Training(losses=[5.5, 9, 9]), "main", 2)
    assert any(each.startswith("a/second, b/second: at step 2") for each in shown(report(keep_run(plan), "markdown")))


def test_the_rerun_line_says_which_files_it_needs():
    folder = make_run()
    assert "It needs" not in report(folder, "markdown")
    (folder / "case.files").mkdir()
    (folder / "case.files/bug.py").touch()
    assert all("It needs bug.py." in report(folder, each).replace("`", "") for each in ("markdown", "html"))
    assert "your own site file in place of" in report(gpu_run("thunder-1176"), "markdown")
