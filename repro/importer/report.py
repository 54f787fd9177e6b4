"""Decodes a bug report, and splits its Markdown into numbered lines.

A report is either pasted text or the JSON that `gh issue view --json` prints.
"""

import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from markdown_it import MarkdownIt

from repro.utils.errors import BadInput
from repro.utils.yaml_file import decode

MAX_REPORT_BYTES = 512 * 1024
"""The size of the largest report that is accepted."""
MAX_LINE_LENGTH = 8192
"""The number of characters that are read of a line or a command. It bounds any work that is quadratic in one."""

_TYPED_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
        **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"'),
        **dict.fromkeys("\u2010\u2011\u2212", "-"),
        **dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\u00ad"),
        **dict.fromkeys("\u2028\u2029\x85\r", "\n"),
        "\u00d7": "x",
    }
)
"""Maps typeset characters to those that were typed, and deletes invisible ones."""
_COLOURS_AND_CONTROLS = re.compile(r"\x1b\[[\d;]{0,30}[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_TYPESET_DASHES = re.compile(r"(?<!\S)-?[\u2013\u2014]-?(?=[a-z])")
_HTML_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_HTML_TAGS = re.compile(r"</?(?:pre|code|details|summary|p|br|b)\s?/?>")


@dataclass(frozen=True)
class Report:
    """The text of a bug report, with what GitHub's JSON says about it."""

    text: str
    """The Markdown. For JSON it has the title on line 1, the body from line 3, and then the comments."""
    url: str | None = None
    filed: date | None = None
    """The day on which the issue was opened."""
    first_comment_line: int | None = None
    """The number of the line at which the issue's own text has ended and its comments begin."""
    opening: str = ""
    """The beginning of the text without Unicode's compatibility folding, which would turn a title's x² into x2."""


@dataclass(frozen=True)
class Line:
    """One line of a report, without the Markdown quotes, list marks, fences and table rules around it."""

    number: int
    text: str
    """The content of the line. The cells of a Markdown table are joined by tabs."""
    is_code: bool
    block: int | None = None
    """The number of the first line of the paragraph or code block that the line belongs to."""


def read_report(raw: bytes, name: str) -> Report:
    """Decode a report, or raise `BadInput` with a message that begins with `name`."""
    text = decode(raw, name, MAX_REPORT_BYTES)
    if not text.strip():
        raise BadInput(f"{name}: the report is empty")
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return Report(_as_typed(text), opening=_as_typed(text[:MAX_LINE_LENGTH], "NFC"))
    try:
        issue = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name}: the report begins like JSON, but is not valid JSON: {error}") from None
    if not isinstance(issue, dict) or not isinstance(issue.get("body"), str):
        raise BadInput(
            f"{name}: the JSON is not one issue with a body; use `gh issue view --json title,body,url,createdAt`"
        )
    title = " ".join(_string_at(issue, "title").split())
    issue_text = _as_typed(f"{title}\n\n{issue['body']}")
    comments = issue["comments"] if isinstance(issue.get("comments"), list) else []
    url = _string_at(issue, "html_url") or _string_at(issue, "url")
    return Report(
        text="\n\n".join([issue_text, *(_as_typed(_string_at(comment, "body")) for comment in comments)]),
        url=url if re.fullmatch(r"https?://[!-~]{1,300}", url) else None,
        filed=leading_date(_string_at(issue, "createdAt") or _string_at(issue, "created_at")),
        first_comment_line=issue_text.count("\n") + 2,
        opening=_as_typed(f"{title}\n\n{issue['body']}"[:MAX_LINE_LENGTH], "NFC"),
    )


def leading_date(text: str) -> date | None:
    """Return the date with which the text begins, written as 2024-09-19 or 20240919, if it is a valid one."""
    match = re.match(r"(20\d\d)-?(\d\d)-?(\d\d)", text)
    try:
        return date(*map(int, match.groups())) if match else None
    except ValueError:
        return None


def split_lines(markdown: str) -> list[Line]:
    """Return the lines of a Markdown text that are not blank."""
    parser = MarkdownIt("commonmark").enable("table").disable(["inline", "text_join", "reference", "html_block"])
    lines: list[Line] = []
    row_cells: list[str] | None = None
    block = 0
    for token in parser.parse(markdown):
        if token.map:
            block = token.map[0] + 1
        if token.type == "tr_open":
            row_cells = []
        elif token.type == "tr_close":
            lines.append(Line(block, "\t".join(row_cells or [])[:MAX_LINE_LENGTH], is_code=False))
            row_cells = None
        elif token.type == "inline" and row_cells is not None:
            row_cells.append(_HTML_TAGS.sub(" ", token.content))
        elif token.type in ("inline", "fence", "code_block"):
            texts = token.content.split("\n")
            if token.type == "fence":  # Some reporters type the command straight after the opening fence.
                texts.insert(0, token.info if " " in token.info.strip() else "")
            is_code = token.type != "inline"
            for number, text in enumerate(texts, block):
                content = text if is_code else _HTML_TAGS.sub("", text)
                lines.append(Line(number, content[:MAX_LINE_LENGTH], is_code, block))
    return [line for line in lines if line.text.strip()]


def _string_at(mapping: Any, key: str) -> str:
    """Return the string at a key of untrusted JSON, or an empty string if anything else is there."""
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, str) else ""


def _as_typed(text: str, form: Literal["NFKC", "NFC"] = "NFKC") -> str:
    """Undo what an editor, a terminal or a browser did to the text, and drop an issue template's hidden hints."""
    text = text.replace("\r\n", "\n").translate(_TYPED_CHARACTERS)
    # Normalising in short chunks keeps the time linear, however many combining marks follow each other.
    text = "".join(unicodedata.normalize(form, chunk) for chunk in re.findall(r".{1,200}", text, re.DOTALL))
    text = _TYPESET_DASHES.sub("--", _COLOURS_AND_CONTROLS.sub("", text))
    # A comment leaves its line breaks behind, so that line numbers stay true. One that is never closed is kept.
    return _HTML_COMMENT.sub(lambda match: re.sub(r".+", "", match[0]) if match[0].endswith("-->") else match[0], text)
