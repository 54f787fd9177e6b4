"""Finds the reporter's own Python script in a report, and reads facts from its syntax tree without running it."""

import ast
import builtins
import re
import warnings
from dataclasses import dataclass
from itertools import groupby, islice

from repro.importer.outcomes import stated_outcome
from repro.importer.questions import Questions
from repro.importer.report import Line

_IMPORT = re.compile(r"(import|from) (torch|thunder|lightning|pytorch_lightning|transformers|accelerate|litgpt)\b")
_MAX_BLOCKS = 30
_MAX_UNFENCED_CUTS = 5


@dataclass(frozen=True)
class ReportedScript:
    """A script as the report gives it."""

    text: str
    tree: ast.Module
    line_numbers: range
    """The lines of the report that it stands on."""

    @property
    def imported(self) -> list[str]:
        """The top-level modules that it imports, in order."""
        names = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
        return list(dict.fromkeys(name.partition(".")[0] for name in names))

    @property
    def undefined_names(self) -> set[str]:
        """The names that it reads and binds nowhere, which mark a fragment of a longer script."""
        nodes = list(ast.walk(self.tree))
        read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        for node in nodes:
            name = getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "arg", None) or ""
            bound.add(name.partition(".")[0])
        return set() if "*" in bound else read - bound - {*dir(builtins), "__file__"}

    @property
    def trains(self) -> bool:
        """Whether it seems to step an optimizer, itself or through a trainer."""
        return bool(self.calls("step", "fit") or (self.calls("train") and "Trainer" in self.text))

    def calls(self, *names: str) -> list[ast.Call]:
        """Return its calls of functions or methods with one of these names."""
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return [call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", "")) in names]

    def integer(self, node: ast.AST | None) -> int | None:
        """Return the value of an integer literal, or of a name that is given one such value and no other."""
        if isinstance(node, ast.Name):
            assignments = (other for other in ast.walk(self.tree) if isinstance(other, ast.Assign))
            values = [other.value for other in assignments if getattr(other.targets[0], "id", None) == node.id]
            node = values[0] if len(values) == 1 else None
        return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def argument(call: ast.Call, position: int, keyword: str) -> ast.expr | None:
    """Return an argument of a call, whether it is given by position or by keyword."""
    by_keyword = (given.value for given in call.keywords if given.arg == keyword)
    return call.args[position] if position < len(call.args) else next(by_keyword, None)


def find_script(text: str, lines: list[Line], questions: Questions) -> ReportedScript | None:
    """Return the first whole script in the lines that is not offered as a fix, or else the first script at all."""
    blocks = (list(block) for _, block in groupby(lines, key=lambda line: line.block))
    with_import = (block for block in blocks if block[0].is_code and any(_IMPORT.match(line.text) for line in block))
    scripts = [script for block in islice(with_import, _MAX_BLOCKS) if (script := _from_block(block, questions))]
    if not scripts:
        return _unfenced(text.split("\n")[: lines[-1].number]) if lines else None

    def is_unlikely(script: ReportedScript) -> tuple[bool, bool]:
        return bool(script.undefined_names), stated_outcome(script.line_numbers[0], lines) == "works"

    chosen = min(scripts, key=is_unlikely)
    if len(scripts) > 1:
        questions.ask("which of the report's scripts shows the bug? The draft has this one", chosen.line_numbers[0])
    return chosen


def _from_block(block: list[Line], questions: Questions) -> ReportedScript | None:
    """Return the script in a code block. Its first line may be the rest of the fence, as in `python title=a.py`."""
    error = None
    for lines in (block, block[1:]) if block[1:] and block[0].number == block[0].block else (block,):
        by_number = {line.number: line.text for line in lines}
        numbers = range(lines[0].number, lines[-1].number + 1)
        try:
            return _parsed([by_number.get(number, "") for number in numbers], numbers)
        except SyntaxError as failure:
            error = failure.msg
    questions.ask(f"this block is not valid Python ({error}), so it cannot be the script", block[0].number)
    return None


def _unfenced(texts: list[str]) -> ReportedScript | None:
    """Return the script in text that was copied from a rendered page, and so has no fences around its code."""
    start = next((index for index, text in enumerate(texts) if re.match(r"import \w|from [\w.]+ import ", text)), None)
    if start is None or any(text.lstrip().startswith(("```", "~~~")) for text in texts):
        return None
    end = len(texts)
    for _ in range(_MAX_UNFENCED_CUTS):
        try:
            script = _parsed(texts[start:end], range(start + 1, end + 1))
        except SyntaxError as error:
            end = min(end - 1, start + (error.lineno or 1) - 1)
            continue
        # A heading or an error message after the code may parse too, as a bare name or an annotation.
        prose = (node for node in script.tree.body if _is_prose(node))
        if first_prose := next(prose, None):
            end = start + first_prose.lineno - 1
        else:
            return script if any(map(_IMPORT.match, texts[start:end])) else None
    return None


def _is_prose(node: ast.stmt) -> bool:
    is_word = isinstance(node, ast.Expr) and isinstance(node.value, ast.Name)
    return is_word or (isinstance(node, ast.AnnAssign) and node.value is None)


def _parsed(texts: list[str], numbers: range) -> ReportedScript:
    """Return the script with these lines, or raise SyntaxError."""
    text = "\n".join(texts).rstrip() + "\n"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A script may have invalid escape sequences.
            return ReportedScript(text, ast.parse(text.encode()), numbers)
    except (ValueError, RecursionError, MemoryError):
        raise SyntaxError("it is nested too deeply") from None
