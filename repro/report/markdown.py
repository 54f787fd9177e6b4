"""Markdown to paste into a GitHub issue."""

import re
from collections.abc import Iterable, Iterator

from repro.report.redacted import RedactedReport
from repro.report.summary import SuiteResult
from repro.utils.text import printable

_PIPE = "\\|"
_INERT = re.compile(r"(?!(?i:gh)-\d)[^\W_]+([-'/][^\W_]+)*|[-+]?\d[\d.]*(e[-+]?\d+)?%?|->|\+/-|")
"""Words that GitHub shows as they are. Of others it may make markup, links, mentions or emoji, unless they are code."""


def markdown(post: RedactedReport) -> str:
    return "\n\n".join(_blocks(post)) + "\n"


def overview_markdown(overview: SuiteResult) -> str:
    rows = []
    for line in overview.summary.cases:
        status = line.status.replace("_", " ")
        shown = f"**{status}, which the case does not expect**" if line.outcome == "not as expected" else status
        rows.append([text(overview.scrub(line.case)), text(line.scale), shown, text(overview.scrub(line.reason))])
    return f"**{overview.summary.total}.**\n\n{table(['Case', 'Scale', 'Status', 'Why'], rows)}\n"


def _blocks(post: RedactedReport) -> Iterator[str]:
    def said(words: str) -> str:
        return text(post.line(words))

    sheet, (before, _, after) = post.sheet, post.sheet.answer.partition(": ")
    yield f"**{sheet.status.capitalize()}**{before}: {said(after)}."
    if sheet.warning:
        yield f"> **{said(sheet.warning)}**"
    yield f"Case {said(sheet.title)}"

    yield "### Figures"
    for group in sheet.groups:
        if group.heading:
            yield f"Variant {said(group.heading)}:"
        rows = ([code(row.check), _result(row.result), said(row.text)] for row in group.rows)
        yield table(["Check", "Result", "Finding"], rows)
    for each in sheet.tables:
        yield table(each.headings, ([said(name), *cells] for name, *cells in each.rows), figures=True).replace("~", "≈")
        if each.note:
            yield each.note.replace("~", "≈")

    if sheet.cause or post.traces:
        yield "### Cause" if sheet.cause else "### Failure"
    if sheet.cause:
        yield said(sheet.cause)
    for heading, trace in post.traces:
        yield _folded("Traceback", f"{said(heading)}:\n\n{_fenced(trace, 'text')}")

    yield "### What this rests on"
    yield "\n".join(f"- **{label}:** {said(words)}" for label, words in sheet.evidence)
    yield "### Versions"
    yield "\n".join(f"- {said(each)}" for each in post.versions)
    yield "### Rerun"
    if post.case:
        yield _folded("The case", _fenced(post.block(post.case), "yaml"))
    if post.needs:
        yield said(post.needs)
    yield _fenced(post.line(post.rerun), "sh")


def text(words: str) -> str:
    """One line that shows as the words themselves."""
    return " ".join(map(_word, printable(words).split()))


def _word(word: str) -> str:
    rest = word.lstrip("(\"'")
    core = rest.rstrip(")\"'.,;:")
    core += ")" * (core.count("(") > core.count(")") and rest[len(core) :].startswith(")"))
    return word if _INERT.fullmatch(core) else f"{word[: -len(rest)]}{code(core)}{rest[len(core) :]}"


def code(words: str) -> str:
    ticks = _more_ticks(words, 1)
    return f"{ticks} {words} {ticks}" if "`" in words else f"`{words}`"


def table(headings: list[str], rows: Iterable[list[str]], figures: bool = False) -> str:
    rule = ["---", *["--:" if figures else "---"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(each.replace('|', _PIPE) for each in row)} |" for row in [headings, rule, *rows])


def _result(result: str) -> str:
    return f"**{result}**" if result == "violated" else result


def _fenced(block: str, language: str) -> str:
    ticks = _more_ticks(block, 3)
    return f"{ticks}{language}\n{block.rstrip()}\n{ticks}"


def _more_ticks(words: str, least: int) -> str:
    return "`" * max([least, *(len(each) + 1 for each in re.findall("`+", words))])


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
