"""Reports as the commands write them, and the charts, which are slow to draw."""

import json
import math
import re
import shutil
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from repro.report.charts import ChartDrawer
from repro.report.formats import FORMATS
from repro.run.folder import judge_folder, with_details
from tests.hostile import MARKUP, TENSOR, hostile_run
from tests.rendered import GITHUB, drawn_texts, inlines, report, shown
from tests.support import GPU_RUNS, gpu_run, repro, write_case
from tests.synthetic import Training, make_run, tensors

FILES = {"verdict.json", "report.txt", "report.md", "junit.xml", "report.html"}


def test_markdown_has_the_answer_first_and_all_that_the_verdict_says():
    result = repro("report", make_run(bug={"violates": ["loss"]}))

    verdict, lines = json.loads(repro("judge", "run", "--json").stdout), shown(result.stdout)
    assert (result.returncode, lines[0]) == (0, f"Reproduced, as the case expects: {verdict['reason']}.")
    assert re.findall(r"^### (.*)", result.stdout, re.M) == [
        "Findings",
        "Cause",
        "What this rests on",
        "Versions",
        "Rerun",
    ]
    assert {finding["summary"] for finding in verdict["findings"]} | {verdict["cause"]["summary"]} <= set(lines)
    case, rerun = (token.content for token in GITHUB.parse(result.stdout) if token.type == "fence")
    assert (case, rerun) == (Path("run/case.yaml").read_text(), "repro run case.yaml --scale cpu\n")


def test_titles_errors_and_tensor_names_stay_text():
    folder = hostile_run()
    text, page = report(folder, "markdown"), report(folder, "html")
    suite = ElementTree.fromstring(report(folder, "junit"))

    for words in (f"case: {MARKUP}", TENSOR, f"ValueError: {MARKUP}"):
        assert any(words in line for line in shown(text))
    raw = {token.content.strip() for token in GITHUB.parse(text) if token.type == "html_block"}
    assert raw == {"</details>", *(f"<details><summary>{summary}</summary>" for summary in ("Traceback", "The case"))}
    assert {token.type for line in inlines(text) for token in line} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert suite.find(".//property[@name='title']").get("value").startswith(MARKUP)
    assert [
        any(words in failure.get("message") for failure in suite.iter("failure")) for words in (MARKUP, TENSOR)
    ] == [1, 1]
    assert not re.search(r"<script|<img src=x|<b>|href=.javascript", page)
    assert any(TENSOR.removesuffix(".weight") in texts for texts in drawn_texts(page))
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


def test_the_charts_have_the_findings_own_figures_and_place_the_fault():
    wrong = tensors(3, 1) | {"norm.weight": tensors(3, 1)["norm.weight"] * 3}
    second = Training(losses=[5.5, 5.4, 9], later_gradients={2: wrong})
    result = with_details(judge_folder(make_run(first=Training(precise=Training()), second=second)))

    (curves,), findings = result.details.curves, {finding.check: finding for finding in result.verdict.findings}
    assert curves.losses == {"first": [5.5, 5.4, 5.3], "second": [5.5, 5.4, 9]}
    for check, step in (("gradients", 2), ("loss", 3)):
        assert (
            [n for n, share in curves.ratios_by_check[check].items() if share > 1] == [findings[check].step] == [step]
        )
        assert curves.ratios_by_check[check][step] == pytest.approx(findings[check].value / findings[check].limit)
    past = [(layer, n) for layer, steps in curves.ratios_by_layer["gradients"].items() for n in steps if steps[n] > 1]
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

    assert {file.name for file in Path("out").iterdir()} >= FILES
    with tarfile.open("out.tar.gz") as archive:
        assert {name.removeprefix("bundle/") for name in archive.getnames()} >= FILES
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


def test_a_chart_does_not_call_an_undecided_check_within_its_limit():
    page = report(make_run(first=Training(losses=[math.nan] * 3), second=Training(losses=[math.nan] * 3)), "html")
    assert "Inconclusive, whatever is drawn: loss." in page


def test_the_rerun_line_says_which_files_it_needs():
    folder = make_run()
    assert "It needs" not in report(folder, "markdown")
    (folder / "case.files").mkdir()
    (folder / "case.files/bug.py").touch()
    assert all("It needs bug.py." in report(folder, name).replace("`", "") for name in ("markdown", "html"))
    assert "your own site file in place of" in report(gpu_run("thunder-1176"), "markdown")


def test_every_value_check_is_drawn_however_many_there_are():
    checks = [f"check {number}" for number in range(7)]
    svg = ChartDrawer(str).error_ratios({check: {1: 0.5, 2: 2.0} for check in checks}, steps=2)
    assert set(checks) <= {element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")}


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
    assert [suite.get("name") for suite in ElementTree.parse("out/junit.xml").getroot()] == ["thunder-1176", "a <b>"]
    assert repro("report", "out", "--format", "html").stdout == Path("out/index.html").read_text()
    shutil.rmtree("out/a <b>")
    assert "has lost the run folder of" in repro("report", "out").stderr
