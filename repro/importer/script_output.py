"""Finds the output that a report quotes of its script, and decides whether it can be claimed as the bug."""

import ast
import re
from dataclasses import replace
from itertools import groupby, takewhile

from repro.importer.outcomes import stated_outcome
from repro.importer.questions import Questions, one_line
from repro.importer.report import Line
from repro.importer.script_source import ReportedScript

_OUTPUT_HEADING = re.compile(r"(?i)(?:actual |observed )?(?:outputs?|prints|results?):?")
_RANDOM_DRAWS = ("rand", "randn", "rand_like", "randn_like", "randint", "normal", "normal_", "uniform_", "Linear")
_MAX_PRINTED_LINES = 20
_LONGEST_PRINTED_LINE = 900
_OBJECTION = re.compile(r"(?i)(?:but |it )*(?:should|expected)\b")
_NUMBER_LIST = re.compile(r"\[[-+.,e\d\s\[\]]+\]")


def other_blocks(script: ReportedScript, lines: list[Line]) -> list[list[Line]]:
    """Return the code blocks other than the script that are not said to be the right or the expected result."""
    blocks = [list(block) for _, block in groupby(lines, key=lambda line: line.block)]
    others = (block for block in blocks if block[0].is_code and block[0].number not in script.line_numbers)
    return [block for block in others if stated_outcome(block[0].number, lines) != "works"]


def printed_lines(script: ReportedScript, lines: list[Line], questions: Questions) -> list[str]:
    """Return the quoted output to claim. A part of it is never claimed, since that part may be the right one."""
    in_comments = _output_in_comments(script)
    printed = _output_in_script(script) or _quoted_output(script, lines) or in_comments
    if not printed:
        return []
    is_unseeded = script.calls(*_RANDOM_DRAWS) and "seed" not in script.text
    if is_unseeded and _differ_only_in_form(printed):
        printed = [replace(line, text=_NUMBER_LIST.sub("[...]", line.text)) for line in printed]
    if is_unseeded and any(re.search(r"\d\.\d{3}", line.text) for line in printed):
        question = "which part of this output is wrong? The script sets no seed, so its numbers differ in every run"
        questions.ask(question, printed[0].number)
        return []
    if len(printed) > _MAX_PRINTED_LINES or any(len(line.text) >= _LONGEST_PRINTED_LINE for line in printed):
        questions.ask("which part of this output is wrong? It is too long to claim whole", printed[0].number)
        return []
    questions.ask(
        "is all this output wrong? The draft counts the bug as reproduced if it is printed", printed[0].number
    )
    texts = [one_line(line.text, _LONGEST_PRINTED_LINE) for line in printed]
    return texts if printed is in_comments else list(dict.fromkeys(texts))  # A log repeats a line for each rank.


def _differ_only_in_form(printed: list[Line]) -> bool:
    """Return whether two lines have the same numbers, and other text around them. That text is then the complaint."""
    numbers = [re.sub(r"\s", "", "".join(_NUMBER_LIST.findall(line.text))) for line in printed]
    forms = [_NUMBER_LIST.sub("", line.text) for line in printed]
    return len(printed) == 2 and numbers[0] == numbers[1] != "" and forms[0] != forms[1] and all(map(_is_bare, forms))


def _is_bare(form: str) -> bool:
    """Return whether a line is a tensor with no label, which would tell it from the other line in any case."""
    return form.strip().startswith("tensor(")


def _output_in_comments(script: ReportedScript) -> list[Line]:
    """Return the comments below calls of `print`, if a further comment there says what should have been printed.

    One line may be right after one call and wrong after another, so its repeats count. Only one process must run.
    """
    texts, printed, objects = script.text.split("\n"), [], False
    if script.calls("init_process_group", "init_device_mesh", "spawn"):
        return []
    for end in sorted(call.end_lineno or 0 for call in script.calls("print")):
        comments = [text.strip().lstrip("# ") for text in takewhile(lambda text: text.lstrip()[:1] == "#", texts[end:])]
        shown = list(takewhile(lambda text: text and not _OBJECTION.match(text), comments))
        objects |= bool(shown) and any(map(_OBJECTION.match, comments))
        printed += [Line(script.line_numbers[0] + end, text, True, script.line_numbers[0]) for text in shown]
    return printed if objects else []


def _output_in_script(script: ReportedScript) -> list[Line]:
    """Return the lines of a string that ends the script and is headed "Output"."""
    last = script.tree.body[-1]
    if not (script.calls("print") and isinstance(last, ast.Expr) and isinstance(last.value, ast.Constant)):
        return []
    heading, _, output = str(last.value.value).strip().partition("\n")
    if not _OUTPUT_HEADING.fullmatch(heading.strip()) or re.search(r"(?i)expect|should", output):
        return []
    number = script.line_numbers[0] + last.lineno - 1
    return [Line(number, text, True, number) for text in output.splitlines() if text.strip()]


def _quoted_output(script: ReportedScript, lines: list[Line]) -> list[Line]:
    """Return the quoted lines that show a value, and that one of the script's own calls of `print` could write."""
    calls = script.calls("print")
    constants = (node.value for call in calls for node in ast.walk(call) if isinstance(node, ast.Constant))
    labels = {text.strip() for text in constants if isinstance(text, str) and re.search(r"[A-Za-z]{3}", text)}

    def is_printed(text: str) -> bool:
        is_own = any(label in text for label in labels) or bool(re.match(r"(D?[Tt]ensor|torch\.Size)\(", text))
        return (
            bool(calls) and is_own and "print(" not in text and bool(re.search(r"\d|nan|inf\b|True|False|None", text))
        )

    blocks = map(_with_tensors_unwrapped, other_blocks(script, lines))
    return [line for block in blocks for line in block if is_printed(line.text.strip())]


def _with_tensors_unwrapped(block: list[Line]) -> list[Line]:
    """Join the lines over which torch printed one tensor, since the wrong value may be in any of them."""
    joined: list[Line] = []
    for line in block:
        before = joined[-1].text if joined else ""
        if "ensor(" in before and before.count("(") > before.count(")") and len(before) < _LONGEST_PRINTED_LINE:
            joined[-1] = replace(joined[-1], text=f"{before} {line.text.strip()}")
        else:
            joined.append(line)
    return joined
