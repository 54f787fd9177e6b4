"""Renders Markdown to paste into a GitHub issue: the report of a run or a suite, and the result of `bisect`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from repro.report.comment import fit_comment
from repro.report.redacted import RedactedReport
from repro.report.view import SuiteResult
from repro.utils.redact import Redactor
from repro.utils.text import count, listing, printable

if TYPE_CHECKING:
    from repro.search.bisect import Bisected, Probed

_OUTCOMES = {"shows": "shows the bug", "passes": "passes", "differs": "fails in another way", "unknown": "undecided"}
_MAX_QUOTED_LENGTH = 400
_ESCAPED_PIPE = "\\|"
_INERT_WORD = re.compile(r"(?!(?i:gh)-\d)[^\W_]+([-'/][^\W_]+)*|[-+]?\d[\d.]*(e[-+]?\d+)?%?|->|\+/-|")
"""Words that GitHub shows as they are. It may turn others into markup, links, mentions or emoji, unless set as code."""


def render_run(report: RedactedReport) -> str:
    """Return the report of one run."""
    return fit_comment(_paragraphs(report))


def render_suite(suite: SuiteResult) -> str:
    """Return the total of a suite, and a table with a row for each case."""
    rows = []
    for row in suite.summary.cases:
        status = row.status.replace("_", " ")
        if row.outcome == "not as expected":
            status = f"**{status}, which the case does not expect**"
        rows.append([escape(suite.redact(row.case)), escape(row.scale), status, escape(suite.redact(row.reason))])
    paragraphs = [f"**{suite.summary.total}.**", table(["Case", "Scale", "Status", "Why"], rows) + "\n"]
    return fit_comment(paragraphs, "`summary.json` and `index.html` in the folder of `repro all` have every case.")


def _paragraphs(report: RedactedReport) -> Iterator[str]:
    def safe(text: str) -> str:
        return escape(report.line(text))

    view = report.view
    yield f"**{view.status.capitalize()}**{view.expectation}: {safe(view.reason)}."
    if view.warning:
        yield f"> **{safe(view.warning)}**"
    yield f"Case {safe(view.title)}"

    yield "### Findings"
    for group in view.groups:
        if group.heading:
            yield f"Variant {safe(group.heading)}:"
        rows = ([code(row.check), _bold_if_violated(row.result), safe(row.text)] for row in group.rows)
        yield table(["Check", "Result", "Finding"], rows)
    for memory in view.tables:
        rows = ([safe(name), *cells] for name, *cells in memory.rows)
        yield table(memory.headings, rows, align_right=True).replace("~", "≈")  # Two tildes would strike text out.
        if memory.note:
            yield memory.note.replace("~", "≈")

    if view.cause:
        yield from ("### Cause", safe(view.cause))
    elif report.tracebacks:
        yield "### Failure"
    for heading, traceback in report.tracebacks:
        yield folded("Traceback", f"{safe(heading)}:\n\n{fenced(traceback, 'text')}")

    if view.output:
        yield from ("### Output", *output_blocks(report))

    yield "### What this rests on"
    yield "\n".join(f"- **{label}:** {safe(text)}" for label, text in view.evidence)
    yield "### Versions"
    yield "\n".join(f"- {safe(line)}" for line in report.versions)
    yield "### Rerun"
    if report.case:
        yield folded("The case", fenced(report.block(report.case), "yaml"))
    if report.needs:
        yield safe(report.needs)
    yield fenced(report.line(report.rerun), "sh") + "\n"


def output_blocks(report: RedactedReport) -> Iterator[str]:
    """Yield what a script printed, as a heading and a block for each set of ranks that printed the same."""
    for heading, text in report.view.output:
        yield from (f"{escape(report.line(heading))}:", fenced(report.block(text), "text"))


def bisected_text(bisected: "Bisected", command: str, redact: Redactor) -> str:
    """Return the result of a bisection: the answer, a table of the probes, and the command that repeats it."""
    # Long texts are redacted before they are cut, because half of a secret would not be recognised.
    probes = [replace(probe, reason=redact(probe.reason)) for probe in bisected.probes]
    rows = []
    for probe in probes:
        outcome = _OUTCOMES[probe.outcome]
        if probe.layers:
            outcome += f" at {count(probe.layers, 'layer')}"
        if probe.outcome in ("differs", "unknown") or bisected.kind == "no_change":
            outcome += f": {_quoted(probe.reason)}"
        rows.append([_quoted(probe.build), str(probe.date or ""), outcome])
    paragraphs = [_bisect_answer(bisected), table(["Build", "Date", "Result"], rows)]
    if cause := next((probe.reason for probe in probes if probe.outcome == "shows" and not probe.layers), None):
        paragraphs.append(f"Where it shows: {_quoted(cause)}")
    paragraphs.append(f"At scale {bisected.scale}, by {code(printable(redact(command)))}")
    return fit_comment(map(redact, paragraphs), "The same command with `--json` lists every probe.")


def _bisect_answer(bisected: "Bisected") -> str:
    """Return the sentence that says in which build the bug came or went, or why there is none."""
    package = f"{bisected.package} " if bisected.package else ""
    if bisected.before and bisected.after:
        dated = {probe.build: _dated_build(probe) for probe in bisected.probes}
        before, after = dated[bisected.before], dated[bisected.after]
        change, state_before = ("came", "passes") if bisected.kind == "break" else ("was fixed", "still has it")
        where = f"in {package}{after}. The build before it, {before}, {state_before}."
        if bisected.untested:
            between = count(len(bisected.untested), "build")
            where = f"after {package}{before}, and by {after}. The {between} between could not be judged."
        return f"The bug of {_quoted(bisected.case)} {change} {where}"
    if bisected.kind == "no_change":
        state = "pass" if bisected.probes[0].outcome == "passes" else "show the bug"
        return f"Nothing to bisect: {package}{listing(map(_dated_build, bisected.probes))} both {state}."
    return "Nothing was bisected: each end must either pass or show the bug."


def _dated_build(probe: "Probed") -> str:
    return f"{_quoted(probe.build)} ({probe.date})" if probe.date else _quoted(probe.build)


def _quoted(text: str) -> str:
    """Return the text as one line of inline code, cut short if it is long."""
    line = printable(" ".join(text.split()))
    return code(line if len(line) <= _MAX_QUOTED_LENGTH else f"{line[:_MAX_QUOTED_LENGTH]}...")


def escape(text: str) -> str:
    """Return one line of Markdown that GitHub shows as the text itself."""
    return " ".join(map(_escape_word, printable(text).split()))


def _escape_word(word: str) -> str:
    """Set a word as code unless it is inert. The punctuation around it stays outside the code."""
    rest = word.lstrip("(\"'")
    core = rest.rstrip(")\"'.,;:?!")
    while core.count("(") > core.count(")") and ")" in rest[len(core) :]:
        core = rest[: rest.index(")", len(core)) + 1]
    return word if _INERT_WORD.fullmatch(core) else f"{word[: -len(rest)]}{code(core)}{rest[len(core) :]}"


def code(text: str) -> str:
    """Return the text as inline code."""
    ticks = _backticks_around(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def table(headings: list[str], rows: Iterable[list[str]], align_right: bool = False) -> str:
    """Return a table of cells that are Markdown already. `align_right` applies to every column but the first."""
    rule = ["---", *("--:" if align_right else "---" for _ in headings[1:])]
    lines = (" | ".join(cell.replace("|", _ESCAPED_PIPE) for cell in row) for row in [headings, rule, *rows])
    return "\n".join(f"| {line} |" for line in lines)


def _bold_if_violated(result: str) -> str:
    return f"**{result}**" if result == "violated" else result


def fenced(block: str, language: str) -> str:
    """Return the text as a block of code."""
    ticks = _backticks_around(block, 3)
    return f"{ticks}{language}\n{block.rstrip()}\n{ticks}"


def _backticks_around(text: str, minimum: int) -> str:
    """Return a run of backticks that is longer than any in the text, so that the text cannot close it."""
    tick_count = max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])
    return "`" * tick_count


def folded(summary: str, body: str) -> str:
    """Return Markdown that is hidden until the reader opens it."""
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
