"""Finds the output that a report quotes of its script, and decides whether it can be claimed as the bug."""

import ast
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby, pairwise, takewhile

from repro.importer.outcomes import stated_outcome
from repro.importer.questions import Questions, one_line
from repro.importer.report import Line
from repro.importer.script_source import ReportedScript

_OUTPUT_HEADING = re.compile(r"(?i)(?:actual |observed )?(?:outputs?|prints|results?):?")
_RANDOM_DRAWS = ("rand", "randn", "rand_like", "randn_like", "randint", "normal", "normal_", "uniform_", "Linear")
_STARTS_RANKS = ("init_process_group", "init_device_mesh", "spawn")
_MAX_PRINTED_LINES = 20
_LONGEST_PRINTED_LINE = 900
_OBJECTION = re.compile(r"(?i)(?:but |it )*(?:should|expected)\b")
_INTRODUCES_OUTPUT = re.compile(
    r"(?i)[\W\d]{0,9}(?:the |it |this )?(?:actual |observed )?(?:outputs?|prints|results?)(?: is)?\W{0,9}"
)
_PRINTED_IN_COMMENT = re.compile(
    r"(?i)\s*# ?(?:outputs?|prints)\b ?:? ?(.{1,200}?)(?:[,;]? \(?(?:which|but|should|expected|instead)\b.*)?"
)
_COMPLAINT = re.compile(r"(?i)\b(?:should|unexpected|wrong|incorrect|instead of)\b")
_VALUE = re.compile(r"\d|nan|inf\b|True|False|None")
_LOG_LINE = re.compile(r"\s*(?:\[rank\d+\]:)? ?(?:\[?[WIE]\d{3,4} |\*{5}|\$ |warnings\.warn)|.*(?:Warning:|NCCL INFO)")
"""Matches the lines of a shell, a launcher or a warning, which stand among a script's own output."""
_BARE_VALUE = re.compile(r"\s*[-\w.:]+\s*")
_TRACEBACK = re.compile(r'Traceback \(most recent|File "[^"]{1,300}", line \d')
_TRACE_HEADER = "# Constructed by "
_ABOUT_TRACE_COMMENTS = re.compile(r"(?i)sub.?symbol|decompos|\bcomments?\b")
_NUMBER_LIST = re.compile(r"\[[-+.,e\d\s\[\]]+\]")


def other_blocks(script: ReportedScript, lines: list[Line]) -> list[list[Line]]:
    """Return the code blocks other than the script that are not said to be the right or the expected result."""
    blocks = [list(block) for _, block in groupby(lines, key=lambda line: line.block)]
    others = (block for block in blocks if block[0].is_code and block[0].number not in script.line_numbers)
    return [block for block in others if stated_outcome(block[0].number, lines) != "works"]


def printed_lines(script: ReportedScript, lines: list[Line], questions: Questions) -> list[str]:
    """Return the quoted output to claim. A part of it is never claimed, since that part may be the right one."""
    printed = _output_in_script(script) or _quoted_output(script, lines)
    printed = printed or _output_in_comments(script) or _output_beside_prints(script, lines)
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
    texts = Counter[str]()
    for _, block in groupby(printed, key=lambda line: line.block):  # Two blocks may quote the same run.
        texts |= Counter(one_line(line.text, _LONGEST_PRINTED_LINE) for line in block)
    return list(texts if script.calls(*_STARTS_RANKS) else texts.elements())  # A log repeats a line for each rank.


def is_generated_code(printed: list[str]) -> bool:
    """Return whether claimed output is the listing of a function, whose spelling changes between versions anyway."""
    return any(re.fullmatch(r"def \w+\(.*\):", text) for text in printed)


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
    if script.calls(*_STARTS_RANKS):
        return []
    for end in sorted(call.end_lineno or 0 for call in script.calls("print")):
        comments = [text.strip().lstrip("# ") for text in takewhile(lambda text: text.lstrip()[:1] == "#", texts[end:])]
        shown = list(takewhile(lambda text: text and not _OBJECTION.match(text), comments))
        objects |= bool(shown) and any(map(_OBJECTION.match, comments))
        printed += [Line(script.line_numbers[0] + end, text, True, script.line_numbers[0]) for text in shown]
    return printed if objects else []


def _output_beside_prints(script: ReportedScript, lines: list[Line]) -> list[Line]:
    """Return the comments such as `# prints 3` that end calls of `print`, if the report says that something is wrong.

    The values of consecutive calls are joined, since a short value alone could match any other output.
    """
    texts, printed, last_row = script.text.encode().split(b"\n"), list[Line](), -1
    if script.calls(*_STARTS_RANKS) or not any(_COMPLAINT.search(line.text) for line in lines):
        return []
    for call in sorted(script.calls("print"), key=lambda call: call.lineno):
        row = call.end_lineno or 0
        rest = b"".join(texts[row - 1 : row])[call.end_col_offset :].decode(errors="replace")
        if comment := _PRINTED_IN_COMMENT.fullmatch(rest.rstrip()):
            if call.lineno == last_row + 1:
                printed[-1] = replace(printed[-1], text=f"{printed[-1].text} {comment[1]}")
            else:
                printed.append(Line(script.line_numbers[0] + row - 1, comment[1], True, script.line_numbers[0]))
            last_row = row
    return [] if any(_BARE_VALUE.fullmatch(line.text) for line in printed) else printed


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
    """Return the quoted lines that the script's own calls of `print` could write, from the blocks that show a value.

    A block is output if it is introduced so, or if it shows a tensor or a label of those calls. Lines that have
    neither count too, unless every call has a label.
    """
    labels_by_call = [_labels(call) for call in script.calls("print")]
    if not labels_by_call:
        return []
    labels, printed = set[str]().union(*labels_by_call), []
    prose_above = {line.number: before.text for before, line in pairwise(lines) if not before.is_code}
    may_shorten_trace = not any(_ABOUT_TRACE_COMMENTS.search(line.text) for line in lines if not line.is_code)
    for block in map(_with_tensors_unwrapped, other_blocks(script, lines)):
        if any(_TRACEBACK.search(line.text) for line in block):
            continue
        own = [line for line in block if _is_labelled(line.text.strip(), labels)]
        is_introduced = _INTRODUCES_OUTPUT.fullmatch(prose_above.get(block[0].number, ""))
        if is_introduced or (any(_VALUE.search(line.text) for line in own) and not all(labels_by_call)):
            own = _with_bare_values_joined(_without_noise(block, may_shorten_trace))
        is_ambiguous = len(own) == 1 and _BARE_VALUE.fullmatch(own[0].text) and len(labels_by_call) > 1
        if any(_VALUE.search(line.text) for line in own) and not is_ambiguous:
            printed += own
    return printed


def _labels(call: ast.Call) -> set[str]:
    """Return the fixed texts that a call of `print` writes. The argument of a function that it calls is not one."""
    labels, pending = set(), list(call.args)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            labels |= {part.strip() for part in re.split(r"\{[^{}]*\}|%[\d.]{0,9}[a-z]|\n", node.value)}
        elif isinstance(node, ast.Call):
            pending.append(node.func)  # This reaches the text in "...".format(x).
        elif not isinstance(node, ast.FormattedValue | ast.Subscript):
            pending += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return {label for label in labels if re.search(r"[A-Za-z]{3}", label)}


def _is_labelled(text: str, labels: set[str]) -> bool:
    is_own = any(label in text for label in labels) or bool(re.match(r"(D?[Tt]ensor|torch\.Size)\(", text))
    return is_own and "print(" not in text and not _LOG_LINE.match(text)


def _without_noise(block: list[Line], may_shorten_trace: bool) -> list[Line]:
    """Return a block of output without a launcher's lines, and a trace of Thunder with only the code that it runs."""
    if may_shorten_trace and any(line.text.startswith(_TRACE_HEADER) for line in block):
        block = [line for line in block if not line.text.lstrip().startswith(("#", "import ", "from "))]
    return [line for line in block if not (_LOG_LINE.match(line.text) or line.text.startswith(_TRACE_HEADER))]


def _with_bare_values_joined(block: list[Line]) -> list[Line]:
    """Join each line that is a single value, such as `True`, to its neighbour, since only its place identifies it."""
    joined: list[Line] = []
    for line in block:
        before = joined[-1].text if joined else ""
        if 0 < len(before) < _LONGEST_PRINTED_LINE and any(map(_BARE_VALUE.fullmatch, (before, line.text))):
            joined[-1] = replace(joined[-1], text=f"{before} {line.text.strip()}")
        else:
            joined.append(line)
    return joined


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
