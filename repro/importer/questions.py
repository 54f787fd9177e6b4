"""What a report leaves open."""

from repro.utils.text import count

_MOST = 40
_LONGEST = 400


class Questions:
    def __init__(self) -> None:
        self._lines: dict[str, int | None] = {}

    def ask(self, text: str, line: int | None = None) -> None:
        """`text` may quote the report."""
        self._lines.setdefault(one_line(text, _LONGEST), line)

    def listed(self) -> list[str]:
        asked = [f"line {line}: {text}" if line else text for text, line in self._lines.items()]
        more = len(asked) - _MOST
        return asked[:_MOST] + [f"{count(more, 'more question')} left out; import a shorter text"] * (more > 0)


def one_line(text: str, longest: int) -> str:
    words = "".join(each if each.isprintable() else " " for each in text[: 2 * longest]).split()
    line = " ".join(words)
    return line if len(line) <= longest else f"{line[: longest - 3]}..."
