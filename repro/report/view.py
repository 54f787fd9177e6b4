"""What a report says, in whatever format. All of it is plain text, and much of it other people's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from repro.protocol import records
from repro.registry.scales import SCALES
from repro.report.memory import Table, memory_tables
from repro.results.failures import Failure, innermost_frame
from repro.results.finding import Finding, Result
from repro.run.folder import RECORDS, RunResult
from repro.utils.text import count
from repro.verdict.judge import Verdict


@dataclass(frozen=True)
class Row:
    result: Result
    check: str
    text: str


@dataclass(frozen=True)
class Group:
    heading: str | None
    rows: list[Row]


@dataclass(frozen=True)
class ReportView:
    title: str
    status: str
    answer: str
    """Follows the status."""
    warning: str | None
    groups: list[Group]
    tables: list[Table]
    cause: str | None
    where: list[str]
    """In the run folder, to read on about a failure."""
    evidence: list[tuple[str, str]]
    """What it rests on, each with a label."""


def view_of(judged: RunResult) -> ReportView:
    verdict, about = judged.verdict, judged.description
    expectation = {0: ", as the case expects", 1: ", which the case does not expect", 3: ""}[verdict.exit_code]
    evidence = {
        "Scale": [about.scale],
        "GPU": verdict.devices if SCALES[verdict.scale].measures_gpu_memory else [],
        "Model": about.models,
        "Stack": about.stacks,
        "Image": [_image(each) for each in verdict.images],
        "Note": about.notes + verdict.notes,
    }
    return ReportView(
        title=f"{verdict.case}: {about.title}",
        status=verdict.status.replace("_", " "),
        answer=f"{expectation}: {verdict.reason}",
        warning=unexpected_pass(verdict),
        groups=list((_by_variant if verdict.findings[0].cell is None else _of_a_matrix)(verdict.findings)),
        tables=memory_tables(verdict),
        cause=verdict.cause.summary if verdict.cause else None,
        where=[line for name, each in verdict.failures.items() for line in _where(name, each)],
        evidence=[(label, text) for label, texts in evidence.items() for text in texts],
    )


def unexpected_pass(verdict: Verdict) -> str | None:
    if verdict.status != "not_reproduced" or verdict.as_expected:
        return None
    return (
        "UNEXPECTED PASS: the bug is gone where it is known to show. If these versions fix it, name them under "
        "fixed_in; if not, the case no longer triggers it."
    )


def _image(image: records.Image) -> str:
    short = f" ({image.id.removeprefix('sha256:')[:12]})" if image.id else ""
    base = re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1", image.base)
    return f"{image.reference or image.tag}{short} on {base}"


def _by_variant(findings: list[Finding]) -> Iterator[Group]:
    reference = findings[0].variant
    for (variant, role), group in groupby(findings, key=lambda each: (each.variant, each.role)):
        heading = f"{variant} (the reference)" if variant == reference else f"{variant} against {reference}"
        heading += ", again from one shared start (the control)" * (role == "control")
        yield Group(heading, [Row(each.result, each.check, each.summary) for each in group])


def _of_a_matrix(findings: list[Finding]) -> Iterator[Group]:
    """It has too many findings to list. Those that held are counted, and those that say the same are joined."""
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for each in findings:
        summary = "" if each.result == "held" else each.summary
        alike.setdefault((each.result, each.check, each.role, summary), []).append(each)
    rows = []
    for (_, check, role, summary), found in alike.items():
        named = len(found) == 1 or found[0].result == "violated"
        who = ", ".join(each.label for each in found) if named else count(len(found), "variant")
        who += " (control)" * (role == "control")
        rows.append(Row(found[0].result, check, f"{who}: {summary}" if summary else who))
    yield Group(None, rows)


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
