"""Reads what a report says that its script does wrong, and writes that as the `bug` of the draft.

The evidence is tried from the strongest to the weakest: a quoted error, a hang, a comparison that the script makes
itself, and quoted output. A claim that many other failures would meet too is never made.
"""

import ast
import re
from itertools import pairwise
from typing import Any

from repro.importer.claims import CLAUSE_BOUNDARY, affirms, choose_signature
from repro.importer.outcomes import outcome_in
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.script_output import other_blocks, printed_lines
from repro.importer.script_source import ReportedScript
from repro.registry.checks import GRADIENTS, LOSS

_HANGS = r"\b(?:hangs?|hanging|hung|deadlock\w*|never (?:returns|finishes)|(?:gets?|is|are) stuck(?! at -?\d))\b"
_ABOUT_COLLECTIVES = re.compile(r"(?i)mismatch between collectives|collective operation timeout|timed out waiting")
_FAILED_COMPARISON = re.compile(r"(?:Tensor-likes|Scalars) are not (?:close|equal)")
_QUOTED_DIFFERENCE = re.compile(r"(?:Greatest a|A)bsolute difference: (\d{1,20}(?:\.\d{1,30})?(?:e[-+]?\d\d?)?)")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_WRONG_VALUES = r"differ|mismatch|wrong|incorrect|inconsistent|diverg|(?:not|n't) (?:the same|match|equal|close|agree)"
_IS_NOT_ABOUT_VALUES = r"\b(?:crash\w*|segfault\w*|slow\w*|leak\w*|out of memory|oom)\b"
_TRAINED_VALUES = r"\b(?:loss(?:es)?|gradients?|grads?|weights?)\b"
_RAISE = re.compile(r"raise \w+Error\(((?:\s*f?\"[^\"\n]*\")+)")
_FRAME = re.compile(r'File "[^"]+", line \d+')
_SHORTEST_MESSAGE, _SHORTEST_SOURCE_LINE = 30, 8
_READS_LIKE_ERROR = re.compile(r"\b(?:expect\w*|must|cannot|can't|not|failed|invalid|unsupported|only)\b", re.I)


def script_bug(
    script: ReportedScript, all_lines: list[Line], compares_runs: bool, questions: Questions
) -> dict[str, Any]:
    """Return the draft's `bug`. If the report has no symptom that can be checked, it says `unknown`.

    `compares_runs` says whether the report runs the script in more than one way.
    """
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
    if error or (error := _raised_in_source(script, all_lines) or _message_without_type(script, all_lines, questions)):
        return {"error": error}
    if crash := _type_and_line(script, lines, questions):
        return crash
    if compares_runs and script.trains and says(_WRONG_VALUES) and says(_TRAINED_VALUES):
        questions.ask(
            "should the commands train alike? The draft compares their values, and claims that the loss differs"
        )
        return {"violates": [LOSS.name if says(r"\bloss") else GRADIENTS.name]}
    if not says(_IS_NOT_ABOUT_VALUES) and (printed := printed_lines(script, all_lines, questions)):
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
    signature = signature or choose_signature(lines, questions)  # A traceback may be cut short after its cause.
    if signature and re.fullmatch(r"\w+", signature) and not signature.startswith("SIG"):
        questions.ask(f"what is the message of the {signature}? The type alone does not tell one failure from another")
        return None
    return signature


def _raised_in_source(script: ReportedScript, lines: list[Line]) -> str | None:
    """Return the longest fixed part of the message, if the report shows its error as the statement that raises it."""
    for block in other_blocks(script, lines):
        if statement := _RAISE.search("\n".join(line.text for line in block)):
            parts = [part for text in re.findall(r'"([^"\n]*)"', statement[1]) for part in re.split(r"\{.*?\}", text)]
            longest = max(parts, key=len, default="").strip(" .,:")
            return longest[:120] if len(longest) >= _SHORTEST_MESSAGE else None
    return None


def _type_and_line(script: ReportedScript, lines: list[Line], questions: Questions) -> dict[str, str]:
    """Return the claim for a traceback that ends before its message: the type, and the script's line that raised."""
    types = {
        name for line in lines if "raise " not in line.text for name in re.findall(r"\b[A-Z]\w{1,60}Error\b", line.text)
    }
    frames = [line for above, line in pairwise(lines) if _FRAME.search(above.text) or re.match(r" *-+> ", line.text)]
    sources = [text.strip() for text in script.text.split("\n") if len(text.strip()) >= _SHORTEST_SOURCE_LINE]
    quoted = [(source, frame) for frame in frames for source in sources if frame.text.rstrip().endswith(f" {source}")]
    if len(types) != 1 or not quoted:
        return {}
    (error,), (source, frame) = types, quoted[-1]
    questions.ask(f"what is the message of the {error}? The draft counts any that this line raises", frame.number)
    return {"error": error, "raised_at": source}


def _message_without_type(script: ReportedScript, lines: list[Line], questions: Questions) -> str | None:
    """Return the start of a short block that reads like an error's message, in a report that speaks of an error."""
    prose = (line.text for line in lines if not line.is_code)
    if not any(outcome_in(text) == "fails" or re.search(r"(?i)\bassertion\b", text) for text in prose):
        return None
    for block in other_blocks(script, lines):
        words = re.match(r"[A-Za-z][A-Za-z_.'-]*(?:,? [A-Za-z][A-Za-z_.'-]*){5,}", block[0].text.strip())
        if words and len(block) <= 3 and _READS_LIKE_ERROR.search(words[0]) and words[0][:20] not in script.text:
            questions.ask("is this the message of the error? The report does not give its type", block[0].number)
            return words[0][:120]
    return None


def _compares_tensors(script: ReportedScript) -> bool:
    tests = [node.test for node in ast.walk(script.tree) if isinstance(node, ast.Assert)]
    return bool(script.calls("assert_close")) or any(call in tests for call in script.calls("equal", "allclose"))
