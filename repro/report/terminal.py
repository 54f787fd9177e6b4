"""The verdict on one screen."""

import io
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby

from rich.console import Console
from rich.text import Text

from repro.base.text import count
from repro.checks.failure import Failure, innermost_frame
from repro.checks.finding import Finding
from repro.checks.verdict import Verdict
from repro.contract import records
from repro.report.memory import STYLES, memory_table
from repro.run.folder import RECORDS, Judged

WIDTH = 110
_LABEL = 9


def print_report(judged: Judged, program: str, console: Console | None = None) -> None:
    console = console or Console()
    width = max(60, min(console.width, WIDTH)) if console.is_terminal else WIDTH
    for line in _lines(judged, program, width):
        console.print(line, soft_wrap=True)


def report_text(judged: Judged, program: str) -> str:
    text = io.StringIO()
    print_report(judged, program, Console(file=text, force_terminal=False, color_system=None))
    return text.getvalue()


def unexpected_pass(verdict: Verdict) -> str | None:
    if verdict.status != "not_reproduced" or verdict.as_expected:
        return None
    return (
        "UNEXPECTED PASS: the bug is gone where it is known to show. If these versions fix it, name them under "
        "fixed_in; if not, the case no longer triggers it."
    )


def _lines(judged: Judged, program: str, width: int) -> Iterator[Text]:
    verdict, about = judged.verdict, judged.description
    status = verdict.status.replace("_", " ").upper()
    expectation = {0: ", as the case expects", 1: ", which the case does not expect", 3: ""}[verdict.exit_code]
    colour = {0: "green", 1: "red", 3: "yellow"}[verdict.exit_code]
    yield _wrapped(Text(), f"{verdict.case}: {about.title}", width)
    yield _wrapped(Text(status, f"bold {colour}"), f"{expectation}: {verdict.reason}", width, hanging=False)
    if warning := unexpected_pass(verdict):
        yield Text(textwrap.fill(warning, width), "bold red")

    yield Text()
    in_matrix = verdict.findings[0].cell is not None
    for block in (_matrix_findings if in_matrix else _findings)(verdict, width), memory_table(verdict):
        if lines := list(block):
            yield from [*lines, Text()]

    rows = [("Cause", [verdict.cause.summary] if verdict.cause else [])]
    rows += [("Where", [line for name, each in verdict.failures.items() for line in _where(name, each)])]
    rows += [
        ("Scale", [about.scale]),
        ("GPU", verdict.devices * (verdict.scale != "cpu")),
        ("Model", about.models),
        ("Stack", about.stacks),
        ("Image", [_image(each) for each in verdict.images]),
    ]
    rows += [("Note", about.notes + verdict.notes)]
    for label, texts in rows:
        yield from (_wrapped(Text(label.ljust(_LABEL), "bold"), text, width) for text in texts)
    for label, text in (("Records", str(judged.folder)), ("Rerun", f"{program} {about.rerun}")):
        yield Text.assemble((label.ljust(_LABEL), "bold"), printable(text))  # Never wrapped: they are for copying.


def _image(image: records.Image) -> str:
    short = f" ({image.id.removeprefix('sha256:')[:12]})" if image.id else ""
    base = re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1", image.base)
    return f"{image.reference or image.tag}{short} on {base}"


def _findings(verdict: Verdict, width: int) -> Iterator[Text]:
    reference = verdict.findings[0].variant
    for (variant, role), group in groupby(verdict.findings, key=lambda each: (each.variant, each.role)):
        heading = f"{variant} (the reference)" if variant == reference else f"{variant} against {reference}"
        yield Text(heading + ", again from one shared start (the control)" * (role == "control"), "bold")
        yield from (_finding(each, each.summary, verdict, width) for each in group)


def _matrix_findings(verdict: Verdict, width: int) -> Iterator[Text]:
    """A matrix has too many findings to list. Those that held are counted, and those that say the same are joined."""
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for each in verdict.findings:
        summary = "" if each.result == "held" else each.summary
        alike.setdefault((each.result, each.check, each.role, summary), []).append(each)
    for (_, _, role, summary), found in alike.items():
        who = (found[0].label if len(found) == 1 else count(len(found), "variant")) + " (control)" * (role == "control")
        yield _finding(found[0], f"{who}: {summary}" if summary else who, verdict, width)


def _finding(finding: Finding, text: str, verdict: Verdict, width: int) -> Text:
    result = finding.result.ljust(max(len(each.result) for each in verdict.findings) + 2)
    check = finding.check.ljust(max(len(each.check) for each in verdict.findings) + 2)
    return _wrapped(Text.assemble("  ", (result, STYLES[finding.result]), check), text, width)


def _where(variant: str, failure: Failure) -> Iterator[str]:
    """Where in the run folder to read on, and for a stall where each rank stands."""
    if failure.kind in ("not_run", "would_not_fit"):
        return
    folder = f"{RECORDS}/{variant}/{failure.launch}"
    if failure.rank is None:
        yield f"{folder}/{'*.log' if failure.node else records.LAUNCH_LOG}"
    elif len(failure.stacks) > 1 or failure.kind in ("hang", "timeout"):
        places: dict[str, list[str]] = {}
        for rank, stack in failure.stacks.items():
            places.setdefault(innermost_frame(stack), []).append(str(rank))
        for place, ranks in places.items():
            who = count(len(ranks), "rank") if len(ranks) > 8 else f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
            yield f"{variant}, {who}: {place}"
        yield f"every rank's stack is in {folder}/rank-*/{records.STACK}"
    else:
        raised = failure.stacks.get(failure.rank, "Traceback").startswith("Traceback")
        yield f"{folder}/rank-{failure.rank}/{records.OUTPUT if raised else records.STACK}"


def _wrapped(lead: Text, text: str, width: int, hanging: bool = True) -> Text:
    indent = " " * len(lead)
    body = textwrap.fill(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent if hanging else "",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return Text.assemble(lead, body[len(indent) :])


def printable(text: str) -> str:
    """Titles and errors are other people's text, and must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
