"""A report as it is pasted, or as `gh issue view --json` prints it."""

import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import date
from typing import Any

from repro.utils.errors import BadInput
from repro.utils.yaml_file import decode

MOST_BYTES = 512 * 1024
_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
        **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"'),
        **dict.fromkeys("\u2010\u2011\u2212", "-"),
        **dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\u00ad"),
        **dict.fromkeys("\u2028\u2029\x85\r", "\n"),
        "\u00d7": "x",
    }
)
_COLOURS_AND_CONTROLS = re.compile(r"\x1b\[[\d;]{0,30}[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_TYPESET_DASHES = re.compile(r"(?<!\S)-?[\u2013\u2014]-?(?=[a-z])")
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Report:
    text: str
    """Of JSON: the title on line 1, the body from line 3, and then the comments."""
    url: str | None = None
    filed: date | None = None
    comments_from: int | None = None
    """A line number."""


def read_report(raw: bytes, name: str) -> Report:
    text = decode(raw, name, MOST_BYTES)
    if not text.strip():
        raise BadInput(f"{name}: the report is empty")
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return Report(_plain(text))
    try:
        issue = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name}: it begins like JSON, but is not: {error}") from None
    if not isinstance(issue, dict) or not isinstance(issue.get("body"), str):
        raise BadInput(
            f"{name}: the JSON is not one issue with a body; use `gh issue view --json title,body,url,createdAt`"
        )
    own = _plain(f"{' '.join(_text(issue, 'title').split())}\n\n{issue['body']}")
    comments = issue["comments"] if isinstance(issue.get("comments"), list) else []
    url = _text(issue, "html_url") or _text(issue, "url")
    return Report(
        "\n\n".join([own, *(_plain(_text(each, "body")) for each in comments)]),
        url if re.fullmatch(r"https?://[!-~]{1,300}", url) else None,
        day_in(_text(issue, "createdAt") or _text(issue, "created_at")),
        own.count("\n") + 2,
    )


def day_in(text: str) -> date | None:
    """That with which `text` begins, with or without dashes."""
    found = re.match(r"(20\d\d)-?(\d\d)-?(\d\d)", text)
    try:
        return date(*map(int, found.groups())) if found else None
    except ValueError:
        return None


def _text(mapping: Any, key: str) -> str:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, str) else ""


def _plain(text: str) -> str:
    """As it was typed, before an editor or a browser got to it; and without a template's hidden hints."""
    text = text.replace("\r\n", "\n").translate(_PLAIN)
    text = "".join(unicodedata.normalize("NFKC", each) for each in re.findall(r".{1,200}", text, re.DOTALL))
    text = _TYPESET_DASHES.sub("--", _COLOURS_AND_CONTROLS.sub("", text))
    return _COMMENT.sub(lambda found: "\n" * found[0].count("\n") if found[0].endswith("-->") else found[0], text)
