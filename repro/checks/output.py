"""The check `output`: a script does not print the lines that the report quotes under `prints`."""

import math
import re
from decimal import Decimal
from itertools import islice

from repro.analysis.context import CheckContext
from repro.protocol import records
from repro.results.finding import CheckResult, Inconclusive
from repro.results.output import read_output

_MOST_BYTES = 1 << 24
_LONGEST_SHOWN = 300
_NUMBER = r"(?<![\w.])-?(?:\d{1,40}\.\d{0,40}|\.?\d{1,40})(?:[eE][-+]?\d{1,3})?(?!\w|\.\d)"
_ANY_NUMBERS = r"\[[-+.,e\d\s\[\]]{1,20000}\]"
"""What `[...]` in a quoted line matches."""
_FIRST_WORD = r"(?i:(?<!\bnot )(?<!\bno )(?<!n't ))\b"
"""A quoted line may follow a prefix, but "equal" must match in neither "unequal" nor "not equal"."""
_VALUE = rf"{_NUMBER}|\b(?:True|False|None|nan|inf|torch\.(?:b?float|u?int|complex)\d+|torch\.bool)\b"
_OBJECT = re.compile(r"\b[A-Za-z_][\w.]{0,80}\(")
"""Matches the start of an object as a library prints it, such as `tensor(` or `DeviceMesh(`."""


def output(context: CheckContext) -> CheckResult:
    """Look for each quoted line in the output of every rank. The check is violated if all of them are there."""
    launch, lines = context.variant.values, context.run.bug.prints if context.run.bug else []
    if launch.launch.ended == "not_started" or not lines:
        raise Inconclusive(f"{launch.name} did not run")
    paths = [folder / records.OUTPUT for folder in launch.rank_folders]
    text = "\n".join(read_output(path, _MOST_BYTES) for path in paths)
    absent = [line for line in lines if not is_printed(line, text, times=lines.count(line))]
    if not absent:
        quoted = ", ".join(f"'{line.strip()}'" for line in lines[:3]) + (" and the other lines" if lines[3:] else "")
        return CheckResult.exact(f"the script prints {quoted}, as in the report", len(lines))
    missing = absent[0]
    if not launch.main.finished:
        raise Inconclusive(f"{launch.name} did not finish, and had not printed '{missing.strip()}'")
    if any(path.is_file() and path.stat().st_size > _MOST_BYTES for path in paths):
        raise Inconclusive(f"a rank printed more than {_MOST_BYTES >> 20} MiB, and only the end of that was read")
    printed_form = _form(text)
    for line in absent:
        # Libraries change how they print their objects, so a change of more than values does not show a fix.
        if _form(line) not in printed_form and (other := _line_with_same_object(line, text)):
            raise Inconclusive(f"'{other}' is printed, which may be the report's '{line.strip()}' in another form")
    if is_printed(missing, text):
        return CheckResult.exact(f"'{missing.strip()}' is printed fewer than {lines.count(missing)} times")
    similar = _pattern(missing).search(text)
    instead = f", but '{' '.join(similar[0].split())}'" if similar else ""
    return CheckResult.exact(f"no rank prints '{missing.strip()}'{instead}")


def is_printed(line: str, text: str, times: int = 1) -> bool:
    """Return whether the text has the line so often, with any spacing, and with numbers that round to the line's."""
    quoted = re.findall(_NUMBER, line)
    matches = (match for match in _pattern(line).finditer(text) if all(map(_rounds_to, match.groups(), quoted)))
    return len(list(islice(matches, times))) == times


def _line_with_same_object(line: str, text: str) -> str | None:
    """Return the first line of the text that has the quoted line's label and an object such as `tensor(...)`.

    If the quoted line has no object of its own, the line that is returned must also have all of its numbers.
    """
    before_object, *objects = _OBJECT.split(line, maxsplit=1)
    label = "".join(re.findall(r"[A-Za-z]\w*", before_object)[:1])
    numbers = re.findall(_NUMBER, line)
    for printed in text.splitlines():
        if label not in printed or not _OBJECT.search(printed):
            continue
        if objects or (numbers and all(is_printed(number, printed) for number in numbers)):
            return " ".join(printed.split())[:_LONGEST_SHOWN]
    return None


def _form(text: str) -> str:
    """Return the words and parentheses of a text, with one `#` in place of each run of values."""
    tokens = re.findall(r"[#()]|\w+", re.sub(_VALUE, "#", text))
    return re.sub(r"(?:# )+", "# ", f" {' '.join(tokens)} ")


def _pattern(line: str) -> re.Pattern[str]:
    """Return a pattern for the line in which any number may stand for each of its own."""
    line = line.strip()
    parts = (r"\s*".join(map(re.escape, part.split())) for part in re.split(f"({_NUMBER})", line)[::2])
    parts = (part.replace(re.escape("[...]"), _ANY_NUMBERS) for part in parts)
    pattern = rf"\s*({_NUMBER})\s*".join(parts).removeprefix(r"\s*")
    return re.compile((_FIRST_WORD if line[0].isalpha() else "") + pattern + (r"\b" if line[-1].isalpha() else ""))


def _rounds_to(printed: str, quoted: str) -> bool:
    """Return whether a printed number is the quoted one. Python prints `3.` and `3.0` only for whole numbers."""
    if re.fullmatch(r"-?\d+(\.0?)?", quoted):
        return Decimal(printed) == Decimal(quoted)
    last_digit = math.pow(10, min(300, int(Decimal(quoted).as_tuple().exponent)))
    return abs(float(printed) - float(quoted)) <= 0.5000001 * last_digit
