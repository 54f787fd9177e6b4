"""Markdown that is too long for a comment on GitHub is shortened, and stays whole where it matters."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from repro.importer.draft import Draft
from repro.report import markdown
from repro.report.comment import fit_comment
from repro.report.markdown import escape, fenced, folded, table
from repro.report.redacted import RedactedReport
from repro.report.view import CaseRow, FindingGroup, FindingRow, SuiteResult, SuiteSummary
from repro.run.folder import judge_folder, with_details
from repro.search.bisect import Bisected, Probed
from repro.triage.reply import reply_text
from repro.triage.run import Triage
from repro.utils.redact import Redactor
from tests.hostile import MARKUP
from tests.rendered import ACTED_ON, GITHUB, shown
from tests.synthetic import make_run

LIMIT = 65_536
NOTICE = "This is shortened to fit in a comment"


def assert_can_be_posted(text):
    """Assert that the text fits, that it leaves nothing open, and that no quoted text has become markup."""
    assert len(text) <= LIMIT
    tokens = GITHUB.parse(f"{text}\n\nAfterwards")
    assert (tokens[-2].content, tokens[-2].level) == ("Afterwards", 1)
    html = [token.content.strip() for token in tokens if token.type == "html_block"]
    details_count = len(html) // 2
    assert [tag.partition("<summary>")[0] for tag in html] == ["<details>", "</details>"] * details_count
    children = [child for token in tokens if token.type == "inline" for child in token.children]
    assert {child.type for child in children} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(ACTED_ON.search(child.content) for child in children if child.type == "text")


def long_report(**parts):
    report = RedactedReport.of(with_details(judge_folder(make_run())))
    return report, replace(report, view=replace(report.view, **parts))


def test_a_text_is_shortened_only_if_it_is_over_the_limit():
    paragraphs = ["Answer", "".ljust(LIMIT - 13, "x"), "End"]
    assert fit_comment(paragraphs) == "\n\n".join(paragraphs)
    assert NOTICE in fit_comment([*paragraphs[:2], "End."])


def test_long_output_loses_its_middle_and_the_rest_of_the_report_stays():
    output = "\n".join(f"step {step} ``` </details>" for step in range(20_000))
    short, long = map(markdown.render_run, long_report(output=[("first, rank 0", output)]))

    assert_can_be_posted(long)
    assert set(short.splitlines()) <= set(long.splitlines())
    assert (long.splitlines()[0], long[-40:]) == (short.splitlines()[0], short[-40:])
    assert all(part in long for part in ("step 0 ", "step 19999 ", "characters left out ...]", "--format html"))


def test_among_many_variants_the_violated_one_is_kept():
    groups = [FindingGroup(f"v{number}", [FindingRow("held", "loss", "fine " * 30)]) for number in range(2_000)]
    groups.append(FindingGroup("last", [FindingRow("violated", "loss", "it differs")]))

    text = markdown.render_run(long_report(groups=groups)[1])

    assert_can_be_posted(text)
    assert {"Variant last:", "it differs", "Cause", "Rerun"} <= set(shown(text))
    assert f"Blocks left out here: {2_001 - text.count('Variant '):,} of 2,001." in text


def test_a_reply_with_a_long_script_and_a_long_report_is_shortened_once(monkeypatch):
    report = long_report(output=[("first, rank 0", "loss 1.0\n" * 20_000)])[1]
    monkeypatch.setattr("repro.triage.reply.RedactedReport", SimpleNamespace(of=lambda result: report))
    draft = Draft({"texts": {"bug.py": "x = 1\n" * 20_000}}, [], runnable=True)

    text = reply_text(Triage(draft, Path("bug.yaml"), report.result, None, ["torch"]))

    assert_can_be_posted(text)
    assert text.startswith("**Fails in another way") and text.endswith(f"{report.line(report.rerun)}\n```\n")
    assert (text.count(NOTICE), text.count("characters left out")) == (1, 2)


def test_a_long_suite_keeps_its_total_and_the_unexpected_case():
    rows = [CaseRow(f"case{number}", "cpu", "reproduced", number < 499, "why " * 100) for number in range(500)]

    text = markdown.render_suite(SuiteResult(Path("out"), SuiteSummary(rows), {}))

    assert_can_be_posted(text)
    assert {"499 as expected, 1 not as expected.", "case499"} <= set(shown(text))
    assert "Rows left out here" in text and "`summary.json`" in text


def test_a_long_bisection_keeps_its_answer_and_its_whole_command():
    probes = [Probed(f"image:{number}", None, "unknown", "why " * 100, None, False) for number in range(300)]
    command = " ".join(["repro bisect case", *(f"--image {probe.build}" for probe in probes)])
    bisected = Bisected(1, "case", "cpu", None, "undecided", None, None, None, None, [], probes)

    text = markdown.bisected_text(bisected, command, Redactor(""))

    assert_can_be_posted(text)
    assert text.startswith("Nothing was bisected") and text.endswith(f"`{command}`") and "`--json`" in text


COUNTS = st.sampled_from([1, 3, 40, 700])
TEXTS = st.builds(lambda word, count: word * count, st.sampled_from([f"{MARKUP}\n", "word ", "w" * 99, "`"]), COUNTS)
LINES = TEXTS.map(lambda text: escape(f"A {text}"))
BLOCKS = st.one_of(
    LINES,
    LINES.map(lambda line: f"> **{line}**"),
    TEXTS.map(lambda text: f"Caption:\n\n{fenced(text, 'text')}"),
    TEXTS.map(lambda text: folded("Title", f"Caption:\n\n{fenced(text, 'text')}")),
    st.builds(lambda line, count: table(["a", "b", "c"], [["", line, "x"]] * count), LINES, st.integers(1, 9)),
    st.builds(lambda line, count: "\n".join([f"- **Note:** {line}"] * count), LINES, st.integers(1, 9)),
    st.just("### Heading"),
)


@settings(max_examples=25, deadline=None)
@given(LINES, st.lists(st.tuples(BLOCKS, COUNTS), max_size=6))
def test_any_shortened_text_is_well_formed_and_ends_with_its_command(answer, repeated):
    blocks = [block for block, count in repeated for _ in range(min(count, 1 + 200_000 // len(block)))]
    command = fenced("repro run case", "sh")

    text = fit_comment([f"**{answer}**", *blocks, "filler " * 10_000, command])

    assert_can_be_posted(text)
    assert text.startswith("**A") and text.endswith(command) and NOTICE in text
