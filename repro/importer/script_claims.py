"""Reads what a report says that its script does wrong, and writes that as the `bug` of the draft.

The evidence is tried from the strongest to the weakest: a quoted error, a hang, a comparison that the script makes
itself, and quoted output. A claim that many other failures would meet too is never made.
"""

import ast
import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from repro.importer.claims import CLAUSE_BOUNDARY, affirms, choose_signature
from repro.importer.outcomes import outcome_in, stated_outcome
from repro.importer.questions import Questions, one_line
from repro.importer.report import Line
from repro.importer.script_source import ReportedScript

_HANGS = r"\b(?:hangs?|hanging|hung|deadlock\w*|never (?:returns|finishes)|(?:gets?|is|are) stuck(?! at -?\d))\b"
_ABOUT_COLLECTIVES = re.compile(r"(?i)mismatch between collectives|collective operation timeout|timed out waiting")
_FAILED_COMPARISON = re.compile(r"(?:Tensor-likes|Scalars) are not (?:close|equal)")
_QUOTED_DIFFERENCE = re.compile(r"(?:Greatest a|A)bsolute difference: (\d{1,20}(?:\.\d{1,30})?(?:e[-+]?\d\d?)?)")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_WRONG_VALUES = r"differ|mismatch|wrong|incorrect|inconsistent|diverg|(?:not|n't) (?:the same|match|equal|close|agree)"
_IS_NOT_ABOUT_VALUES = r"\b(?:crash\w*|segfault\w*|slow\w*|leak\w*|out of memory|oom)\b"
_READS_LIKE_ERROR = re.compile(r"\b(?:expect\w*|must|cannot|can't|not|failed|invalid|unsupported|only)\b", re.I)
_OUTPUT_HEADING = re.compile(r"(?i)(?:actual |observed )?(?:outputs?|prints|results?):?")
_RANDOM_DRAWS = ("rand", "randn", "rand_like", "randn_like", "randint", "normal", "normal_", "uniform_", "Linear")
_MAX_PRINTED_LINES = 20
_LONGEST_PRINTED_LINE = 900


def script_bug(script: ReportedScript, all_lines: list[Line], questions: Questions) -> dict[str, Any]:
    """Return the draft's `bug`. If the report has no symptom that can be checked, it says `unknown`."""
    lines = [line for line in all_lines if line.number not in script.line_numbers]
    comments = [line for line in all_lines if line.number in script.line_numbers and line.text.lstrip()[:1] == "#"]
    clauses = [part for line in lines if not line.is_code for part in CLAUSE_BOUNDARY.split(line.text.lower())]
    text = "\n".join(line.text for line in [*lines, *comments])

    def says(pattern: str) -> bool:
        return any(affirms(clause, pattern) for clause in clauses)

    if _FAILED_COMPARISON.search(text):
        size = _QUOTED_DIFFERENCE.search(text)
        return {"mismatch": True} | ({"mismatch_size": float(size[1])} if size and float(size[1]) else {})
    error = _quoted_error(lines, questions) or _quoted_error(_uncommented(comments), questions)
    if _ABOUT_COLLECTIVES.search(text) or (says(_HANGS) and not error):
        return ({"error": error} if error and "ismatch" in error else {}) | {"hangs": True}
    if error or (error := _message_without_type(script, all_lines, questions)):
        return {"error": error}
    if not says(_IS_NOT_ABOUT_VALUES) and (printed := _printed_lines(script, all_lines, questions)):
        return {"prints": printed}
    if _compares_tensors(script) and (says(_WRONG_VALUES) or "AssertionError" in text):
        questions.ask("does the script's own comparison fail? The report quotes no message of it")
        return {"mismatch": True}
    questions.ask(
        "what goes wrong? The report quotes no error and no output to check; state `error`, `prints` or `hangs`"
    )
    return {"unknown": True}


def _uncommented(comments: list[Line]) -> list[Line]:
    return [Line(line.number, line.text.lstrip("# "), True, line.block) for line in comments]


def _quoted_error(lines: list[Line], questions: Questions) -> str | None:
    """Return the signature of the error that ended the script, unless it is only the name of a type or a signal."""
    last_link = {line.block: line.number for line in lines if _CHAINED.search(line.text)}
    signature = choose_signature([line for line in lines if line.number > last_link.get(line.block, 0)], questions)
    if signature and re.fullmatch(r"\w+", signature) and not signature.startswith("SIG"):
        questions.ask(f"what is the message of the {signature}? The type alone does not tell one failure from another")
        return None
    return signature


def _other_blocks(script: ReportedScript, lines: list[Line]) -> list[list[Line]]:
    """Return the code blocks other than the script that are not said to be the right or the expected result."""
    blocks = [list(block) for _, block in groupby(lines, key=lambda line: line.block)]
    others = (block for block in blocks if block[0].is_code and block[0].number not in script.line_numbers)
    return [block for block in others if stated_outcome(block[0].number, lines) != "works"]


def _message_without_type(script: ReportedScript, lines: list[Line], questions: Questions) -> str | None:
    """Return the start of a short block that reads like an error's message, in a report that speaks of an error."""
    prose = (line.text for line in lines if not line.is_code)
    if not any(outcome_in(text) == "fails" or re.search(r"(?i)\bassertion\b", text) for text in prose):
        return None
    for block in _other_blocks(script, lines):
        words = re.match(r"[A-Za-z][A-Za-z_.'-]*(?:,? [A-Za-z][A-Za-z_.'-]*){5,}", block[0].text.strip())
        if words and len(block) <= 3 and _READS_LIKE_ERROR.search(words[0]) and words[0][:20] not in script.text:
            questions.ask("is this the message of the error? The report does not give its type", block[0].number)
            return words[0][:120]
    return None


def _printed_lines(script: ReportedScript, lines: list[Line], questions: Questions) -> list[str]:
    """Return the quoted output to claim. A part of it is never claimed, since that part may be the right one."""
    printed = _output_in_script(script) or _quoted_output(script, lines)
    if not printed:
        return []
    is_unseeded = script.calls(*_RANDOM_DRAWS) and "seed" not in script.text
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
    return list(dict.fromkeys(one_line(line.text, _LONGEST_PRINTED_LINE) for line in printed))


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

    blocks = map(_with_tensors_unwrapped, _other_blocks(script, lines))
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


def _compares_tensors(script: ReportedScript) -> bool:
    tests = [node.test for node in ast.walk(script.tree) if isinstance(node, ast.Assert)]
    return bool(script.calls("assert_close")) or any(call in tests for call in script.calls("equal", "allclose"))
