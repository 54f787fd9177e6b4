"""The lines of a Markdown text, free of the quotes, lists, fences and table rules around them."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

LONGEST = 8192
"""Of a line or a command. Whatever is quadratic in one is so bounded."""
_TAGS = re.compile(r"</?(?:pre|code|details|summary|p|br|b)\s?/?>")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    """The cells of a Markdown table are joined by tabs."""
    is_code: bool
    block: int | None = None
    """The first line of its paragraph or code block."""


def lines_of(text: str) -> list[Line]:
    """Those that are not blank."""
    parser = MarkdownIt("commonmark").enable("table").disable(["inline", "text_join", "reference", "html_block"])
    lines: list[Line] = []
    cells: list[str] | None = None
    first = 0
    for token in parser.parse(text):
        first = token.map[0] + 1 if token.map else first
        if token.type == "tr_open":
            cells = []
        elif token.type == "tr_close":
            lines.append(Line(first, "\t".join(cells or [])[:LONGEST], False))
            cells = None
        elif token.type == "inline" and cells is not None:
            cells.append(_TAGS.sub(" ", token.content))
        elif token.type in ("inline", "fence", "code_block"):
            own = token.content.split("\n")
            if token.type == "fence":  # Some type the command straight after the opening fence.
                own = [token.info if " " in token.info.strip() else "", *own]
            is_code = token.type != "inline"
            for number, each in enumerate(own, first):
                lines.append(Line(number, (each if is_code else _TAGS.sub("", each))[:LONGEST], is_code, first))
    return [each for each in lines if each.text.strip()]
