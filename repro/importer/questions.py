"""Collects the open questions of a draft: all that the importer guessed, changed or left out."""

from repro.utils.text import count, printable

_MAX_QUESTIONS = 40
_MAX_QUESTION_LENGTH = 400


class Questions:
    """The open questions so far, in the order in which they were first asked."""

    def __init__(self) -> None:
        self._line_numbers: dict[str, int | None] = {}

    def ask(self, question: str, line: int | None = None) -> None:
        """Record a question, unless it was asked before. It may quote the report, so it is made safe to print."""
        self._line_numbers.setdefault(one_line(question, _MAX_QUESTION_LENGTH), line)

    def as_list(self) -> list[str]:
        """Return the questions with their line numbers. If there are too many, the last entry counts the rest."""
        questions = [f"line {line}: {text}" if line else text for text, line in self._line_numbers.items()]
        if len(questions) <= _MAX_QUESTIONS:
            return questions
        omitted = count(len(questions) - _MAX_QUESTIONS, "more question")
        return [*questions[:_MAX_QUESTIONS], f"this list leaves out {omitted}; import a shorter text to see them all"]


def one_line(text: str, max_length: int) -> str:
    """Return the text as one printable line of at most `max_length` characters."""
    line = " ".join(printable(text[: 2 * max_length]).split())
    return line if len(line) <= max_length else f"{line[: max_length - 3]}..."
