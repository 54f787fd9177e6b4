"""Shortens Markdown that is too long for a comment on GitHub, and keeps it well-formed.

It reads only the Markdown that `markdown.py` writes. The room is shared evenly among the sections, and then among the
blocks of each, so a short part stays whole and only the longest ones are cut.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

COMMENT_LIMIT = 65_536
"""The largest number of characters that GitHub accepts in a comment."""
_TARGET = 60_000
"""The length of a shortened text, which leaves room for the notice and for some words of the poster's own."""
_LONGEST_END = 20_000
"""The last block has the command that repeats the run. Up to this length it is never cut."""
_SMALLEST_SHARE = 2_000
"""Blocks are left out rather than all being cut to less than this."""
_LONGEST_CELL = 500
_MARK_ROOM = 80
"""The room that is kept for a mark that says what was left out, and for the markup that closes a block."""
_WHOLE_RUN = (
    "`repro report DIR --format html` gives the whole report of the run folder, and `repro bundle DIR` packs the run "
    "with its case and scripts."
)
_BLOCK = re.compile(r"^(`{3,})\w*\n.*?\n\1$|[^\n]+(?:\n[^\n]+)*", re.MULTILINE | re.DOTALL)
_FENCE = re.compile(r"`{3,}\w*\n")
_CODE = r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)"
_WORD = re.compile(rf"(?:{_CODE}|\S)+")
_VIOLATED = "| **"
"""The start of a bold cell, which marks a violation or an unexpected result."""


class Comment(str):
    """Markdown that fits in a comment. It keeps the whole text, so that it can become a part of another comment."""

    whole: str


def fit_comment(paragraphs: Iterable[str], where: str = _WHOLE_RUN) -> Comment:
    """Join the paragraphs, and shorten them if they are too long. `where` is a sentence that says where the whole is.

    The first block must be the answer, and the last one any command that repeats the run.
    """
    whole = "\n\n".join(text.whole if isinstance(text, Comment) else text for text in paragraphs)
    comment = Comment(whole if len(whole) <= COMMENT_LIMIT else _shortened(whole, where))
    comment.whole = whole
    return comment


@dataclass
class _Passage:
    """Blocks that are kept or left out together: a section, a collapsed block, or a block with its caption."""

    parts: list["_Passage | str"] = field(default_factory=list)
    opening: str = ""
    closing: str = ""

    def __str__(self) -> str:
        return _joined([self.opening, *map(str, self.parts), self.closing])


def _shortened(whole: str, where: str) -> str:
    answer, *blocks = (match[0] for match in _BLOCK.finditer(whole))
    end = blocks.pop() if blocks and len(blocks[-1]) <= _LONGEST_END else ""
    answer = _cut(answer, _TARGET // 10)
    body = _cut(_Passage(list(_sections(blocks))), _TARGET - len(answer) - len(end))
    notice = f"> This is shortened to fit in a comment on GitHub, and each omission is marked. {where}"
    return _joined([answer, notice, body, end]) + ("\n" if whole.endswith("\n") else "")


def _sections(blocks: list[str]) -> Iterator[_Passage]:
    """Yield what comes before the first heading, and then each heading with its blocks."""
    section = _Passage()
    for part in _parts(iter(blocks)):
        if isinstance(part, str) and part.startswith("### "):
            yield section
            section = _Passage(opening=part)
        else:
            section.parts.append(part)
    yield section


def _parts(blocks: Iterator[str]) -> Iterator[_Passage | str]:
    """Yield the blocks, with each collapsed one as a passage, and each table or fence joined to its caption."""
    caption = ""
    for block in blocks:
        if caption and (_FENCE.match(block) or block.startswith("| ")):
            yield _Passage([caption, block])
            caption = ""
            continue
        if caption:
            yield caption
        caption = block if block.endswith(":") and "\n" not in block else ""
        if block.startswith("<details>"):
            yield _Passage(list(_parts(takewhile(lambda inner: inner != "</details>", blocks))), block, "</details>")
        elif not caption:
            yield block
    if caption:
        yield caption


def _cut(part: _Passage | str, room: int) -> str:
    """Return the part in at most `room` characters."""
    if len(text := str(part)) <= room:
        return text
    if isinstance(part, _Passage):
        return _cut_passage(part, room)
    if _FENCE.match(text):
        return _cut_fence(text, room)
    if text.startswith("| "):
        heading, rule, *rows = text.split("\n")
        rows = [f"| {' | '.join(_cut_line(cell, _LONGEST_CELL) for cell in row[2:-2].split(' | '))} |" for row in rows]
        return _cut_lines([heading, rule], rows, "Rows", room)
    if "\n" in text:
        return _cut_lines([], [_cut_line(line, _LONGEST_CELL) for line in text.split("\n")], "Items", room)
    return _cut_line(text, room)


def _cut_passage(passage: _Passage, room: int) -> str:
    """Keep as many parts as can each have a useful share of the room, and cut the longest of them alike."""
    room -= len(passage.opening) + len(passage.closing) + _MARK_ROOM
    texts = list(map(str, passage.parts))
    smallest_share = min(_SMALLEST_SHARE, room // 2 - 2)  # A caption and its block always both fit.
    kept = _chosen(texts, [min(len(text), smallest_share) + 2 for text in texts], room)
    share = _even_share([len(texts[index]) for index in kept], room - 2 * len(kept))
    parts = [_cut(passage.parts[index], share) for index in kept]
    return _joined([passage.opening, *parts, _omission("Blocks", len(kept), len(texts)), passage.closing])


def _chosen(texts: list[str], sizes: list[int], room: int) -> list[int]:
    """Return the indices of the texts to keep, in order. Those with a violation are chosen first."""
    kept = []
    for index in sorted(range(len(texts)), key=lambda index: _VIOLATED not in texts[index]):
        room -= sizes[index]
        if room < 0:
            break
        kept.append(index)
    return sorted(kept)


def _even_share(sizes: list[int], room: int) -> int:
    """Return the largest limit on each size under which they all fit in the room together."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return max(sizes, default=0)


def _cut_lines(heading: list[str], lines: list[str], noun: str, room: int) -> str:
    """Return a table or a list with as many of its lines as fit."""
    kept = _chosen(lines, [len(line) + 1 for line in lines], room - len("\n".join(heading)) - _MARK_ROOM)
    block = "\n".join([*heading, *(lines[index] for index in kept)]) if kept else ""
    return _joined([block, _omission(noun, len(kept), len(lines))])


def _cut_fence(block: str, room: int) -> str:
    """Return a block of code without its middle, since output starts with its setting and ends with its error."""
    opening, _, rest = block.partition("\n")
    body, _, closing = rest.rpartition("\n")
    half = (room - len(opening) - len(closing) - _MARK_ROOM) // 2
    if half <= 0:
        return _omission("Blocks", 0, 1)
    head, tail = body[:half], body[-half:]
    head, tail = head.rpartition("\n")[0] or head, tail.partition("\n")[2] or tail
    mark = f"[... {len(body) - len(head) - len(tail):,} characters left out ...]"
    return "\n".join([opening, head, mark, tail, closing])


def _cut_line(line: str, room: int) -> str:
    """Return the first words of a line. It never ends within inline code, and bold text is closed."""
    if len(line) <= room:
        return line
    ends = takewhile(lambda end: end <= room - _MARK_ROOM, (word.end() for word in _WORD.finditer(line)))
    start = line[: max(ends, default=0)]
    closing = "**" if re.sub(_CODE, "", start).count("**") % 2 else ""
    return f"{start}{closing} ... ({len(line) - len(start):,} characters left out)".lstrip()


def _omission(noun: str, kept: int, total: int) -> str:
    return f"({noun} left out here: {total - kept:,} of {total:,}.)" if kept < total else ""


def _joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))
