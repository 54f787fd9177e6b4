"""Chooses and words what the report of a run, or of several cases, says, for every format to lay out.

Everything here is plain text that is neither escaped nor redacted, and much of it was written by other people.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args

from repro.analysis.memory import MemoryRow
from repro.protocol import records
from repro.protocol.flight_record import DUMP_PREFIX
from repro.protocol.job import FORMAT
from repro.registry.scales import SCALES
from repro.results.failures import DEADLOCK, Failure, innermost_frame
from repro.results.finding import Finding, Result, Status
from repro.run.folder import RECORDS, RunResult
from repro.utils.redact import Redactor
from repro.utils.text import count, label
from repro.verdict.judge import Verdict

_PEAK_HEADINGS = ["allocated", "needed", "rank 0", "reserved", "result", "fits", "reported", "its result", "deviation"]
_KIND_HEADINGS = ["params", "gathered", "grads", "optimizer", "saved", "temporary", "unattributed"]
_PEAK_PREFIXES = {"measured": "", "extrapolated": "~", "out_of_memory": "OOM >"}
_MAX_LISTED_RANKS = 8
_LONGEST_REPEATED = 200
_EXPECTATIONS = {True: ", as the case expects", False: ", which the case does not expect"}
_ROLE_HEADINGS = {
    "main": "",
    "control": ", again from one shared start (the control)",
    "float32": ", again in float32, because rounding was too coarse",
}


@dataclass(frozen=True)
class FindingRow:
    """One line of the findings. In a matrix it may stand for several findings."""

    result: Result
    check: str
    text: str


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one variant under a heading, or those of a whole matrix under none."""

    heading: str | None
    rows: list[FindingRow]


@dataclass(frozen=True)
class MemoryTable:
    """A table in which each row has a variant's name and then its values."""

    headings: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class ReportView:
    """The parts of a run's report, in the order in which they are shown."""

    title: str
    status: str
    expectation: str
    """The clause that follows the status and says whether the case expects it. It is empty for an undecided case."""
    reason: str
    warning: str | None
    groups: list[FindingGroup]
    tables: list[MemoryTable]
    cause: str | None
    output: list[tuple[str, str]]
    """What a script printed, each as a heading and the lines."""
    where: list[str]
    """The places in the run folder that tell more about each failure."""
    evidence: list[tuple[str, str]]
    """The scale, GPU, model, stack and so on that the verdict rests on, each as a label and a text."""


def view_of(result: RunResult) -> ReportView:
    """Return what the report of a judged run says."""
    verdict, description = result.verdict, result.description
    named_gpus = [device for device in verdict.devices if device != records.UNNAMED_GPU]
    evidence = {
        "Worked": verdict.rehearsal.worked if verdict.rehearsal else [],
        "Scale": [description.scale],
        "GPU": named_gpus if SCALES[verdict.scale].measures_gpu_memory else [],
        "Model": description.models,
        "Stack": description.stacks,
        "Image": [_image_text(image) for image in verdict.images],
        "Note": description.notes + verdict.notes,
    }
    has_matrix, findings = verdict.findings[0].cell is not None, _without_repeated_error(verdict)
    return ReportView(
        title=f"{verdict.case}: {description.title}",
        status=verdict.status.replace("_", " "),
        expectation="" if verdict.status == "inconclusive" else _EXPECTATIONS[verdict.as_expected],
        reason=verdict.reason,
        warning=unexpected_pass(verdict),
        groups=[_matrix_group(findings)] if has_matrix else list(_variant_groups(findings)),
        tables=_memory_tables(verdict),
        cause=verdict.assessment.summary if verdict.assessment else verdict.cause.summary if verdict.cause else None,
        output=_output(verdict),
        where=[line for variant, failure in verdict.failures.items() for line in _where(variant, failure)],
        evidence=[(heading, text) for heading, texts in evidence.items() for text in texts],
    )


def _output(verdict: Verdict) -> list[tuple[str, str]]:
    """Return the output of each variant's ranks, with one entry for the ranks that printed the same."""
    entries = []
    for variant, by_rank in verdict.output.items():
        for text in dict.fromkeys(by_rank.values()):
            ranks = [str(rank) for rank in by_rank if by_rank[rank] == text]
            entries.append((f"{variant}, {'ranks' if ranks[1:] else 'rank'} {', '.join(ranks)}", text))
    return entries


def _without_repeated_error(verdict: Verdict) -> list[Finding]:
    """Return the findings, but shorten a long error message that the cause gives in full."""
    cause = verdict.cause.summary if verdict.cause else ""

    def shortened(finding: Finding) -> Finding:
        is_repeated = finding.label in verdict.failures and cause == f"In {finding.label}, {finding.summary}"
        if not is_repeated or len(finding.summary) <= _LONGEST_REPEATED:
            return finding
        return replace(finding, summary=f"{finding.summary.partition(': ')[0]}; the cause below has the error")

    return list(map(shortened, verdict.findings))


def unexpected_pass(verdict: Verdict) -> str | None:
    """Return a warning if the bug did not show although the case expects it to."""
    if verdict.status != "not_reproduced" or verdict.as_expected:
        return None
    return (
        "UNEXPECTED PASS: the bug is gone where it is known to show. If these versions fix it, name them under "
        "fixed_in; if not, the case no longer triggers it."
    )


def with_role(name: str, role: str) -> str:
    """Return the name, marked if it belongs to the control pass or to the repetition in float32."""
    return name if role == "main" else f"{name} ({role})"


def _image_text(image: records.Image) -> str:
    """Describe an image and its base, with digests cut to 12 digits."""
    short_id = f" ({image.id.removeprefix('sha256:')[:12]})" if image.id else ""
    base = re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1", image.base)
    return f"{image.reference or image.tag}{short_id} on {base}"


def _variant_groups(findings: list[Finding]) -> Iterator[FindingGroup]:
    reference = findings[0].variant
    for (variant, role), group in groupby(findings, key=lambda finding: (finding.variant, finding.role)):
        heading = f"{variant} (the reference)" if variant == reference else f"{variant} against {reference}"
        heading += _ROLE_HEADINGS[role]
        yield FindingGroup(heading, [FindingRow(finding.result, finding.check, finding.summary) for finding in group])


def _matrix_group(findings: list[Finding]) -> FindingGroup:
    """Condense a matrix's findings, which are too many to list: count those that held, and join equal ones."""
    alike: dict[tuple[Result, str, str, str], list[str]] = {}
    for finding in findings:
        summary = "" if finding.result == "held" else finding.summary
        alike.setdefault((finding.result, finding.check, finding.role, summary), []).append(finding.label)
    rows = []
    for (result, check, role, summary), labels in alike.items():
        variants = ", ".join(labels) if len(labels) == 1 or result == "violated" else count(len(labels), "variant")
        variants = with_role(variants, role)
        rows.append(FindingRow(result, check, f"{variants}: {summary}" if summary else variants))
    return FindingGroup(None, rows)


def _where(variant: str, failure: Failure) -> Iterator[str]:
    """Yield the files that tell more about a failure, and for a hang the frame at which each rank stands."""
    if failure.kind in ("not_run", "would_not_fit"):
        return
    folder = f"{RECORDS}/{variant}/{failure.launch}"
    if failure.message.startswith(DEADLOCK):  # The message has every rank's line.
        yield f"every rank's stack is in {folder}/rank-0/{records.DEADLOCK}"
    elif failure.rank is None:
        yield f"{folder}/{'*.log' if failure.node else records.LAUNCH_LOG}"
    elif len(failure.stacks) > 1 or failure.kind in ("hang", "timeout"):
        ranks_by_frame: dict[str, list[str]] = {}
        for rank, stack in failure.stacks.items():
            ranks_by_frame.setdefault(innermost_frame(stack), []).append(str(rank))
        for frame, ranks in ranks_by_frame.items():
            listed = f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks)}"
            yield f"{variant}, {count(len(ranks), 'rank') if len(ranks) > _MAX_LISTED_RANKS else listed}: {frame}"
        yield f"every rank's stack is in {folder}/rank-*/{records.STACK}"
        if failure.flight_recorder:
            yield f"the flight recorder's dumps are {folder}/rank-*/{DUMP_PREFIX}*"
    else:
        raised = failure.stacks.get(failure.rank, "Traceback").startswith("Traceback")
        yield f"{folder}/rank-{failure.rank}/{records.OUTPUT if raised else records.STACK}"


def measured_peak_text(row: MemoryRow) -> str:
    """Return a variant's peak in GB, marked if it is extrapolated or only a lower bound."""
    return f"{_PEAK_PREFIXES[row.peak.basis]}{_gb(row.peak.allocated)}" if row.peak else ""


def reported_peak_text(row: MemoryRow) -> str:
    """Return the peak that the bug report states, in GB or as `OOM`."""
    return _gb(row.reported) if isinstance(row.reported, int) else row.reported or ""


def _memory_tables(verdict: Verdict) -> list[MemoryTable]:
    """Return the table of the variants' peaks and the table of what each peak consists of, unless they are empty."""
    rows = verdict.memory
    results = {finding.label: finding.result for finding in verdict.findings if finding.spec.limits_peak_memory}
    notes = {
        "~ extrapolated from three depths": any(row.peak and row.peak.basis == "extrapolated" for row in rows),
        "needed: the peak with no memory limit": any(row.needed for row in rows),
        "its result: the limit applied to the reported value": any(row.reported_result for row in rows),
    }
    peaks = [_peak_cells(row, results.get(label(row.cell, row.variant), "")) for row in rows]
    tables = [
        _table(["Peak memory, GB", *_PEAK_HEADINGS], peaks, "; ".join(note for note in notes if notes[note])),
        _table(["At the peak, GB", *_KIND_HEADINGS], [_kind_cells(row) for row in rows if row.by_kind]),
    ]
    return [table for table in tables if table.rows]


def _peak_cells(row: MemoryRow, result: str) -> list[str]:
    peak, deviation = row.peak, ""
    if peak and peak.basis != "out_of_memory" and isinstance(row.reported, int):
        deviation = f"{peak.allocated / (row.reported or 1) - 1:+.2%}"
    return [
        label(row.cell, row.variant),
        measured_peak_text(row),
        _gb(row.needed) if row.needed else "",
        _gb(peak.rank_0) if peak and peak.rank_0 else "",
        _gb(peak.reserved) if peak and peak.reserved else "",
        result if peak else "",
        row.fits or "",
        reported_peak_text(row),
        row.reported_result or "",
        deviation,
    ]


def _kind_cells(row: MemoryRow) -> list[str]:
    sizes = [(row.by_kind or {}).get(kind, 0) for kind in get_args(records.MemoryKind)]
    return [label(row.cell, row.variant), *map(_gb, sizes)]


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _table(headings: list[str], rows: list[list[str]], note: str = "") -> MemoryTable:
    """Return a table without its empty columns."""
    kept = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return MemoryTable([headings[column] for column in kept], [[row[column] for column in kept] for row in rows], note)


CaseOutcome = Literal["as expected", "not as expected", "undecided", "skipped"]


@dataclass(frozen=True)
class CaseRow:
    """One case in `summary.json`."""

    case: str
    scale: str
    status: Status | Literal["skipped"]
    as_expected: bool | None
    reason: str
    """The warning of an unexpected pass, or the cause of a violation, or else the reason for the status."""
    folder: str | None = None
    """The run folder, once the case has been judged."""

    @classmethod
    def of(cls, result: RunResult) -> "CaseRow":
        """Return the row of a judged run."""
        verdict = result.verdict
        explained = verdict.cause.summary if verdict.cause and verdict.status != "inconclusive" else verdict.reason
        reason = unexpected_pass(verdict) or explained
        return cls(verdict.case, verdict.scale, verdict.status, verdict.as_expected, reason, str(result.folder))

    @property
    def outcome(self) -> CaseOutcome:
        """How this case counts in the total."""
        if self.status in ("skipped", "inconclusive"):
            return "skipped" if self.status == "skipped" else "undecided"
        return "as expected" if self.as_expected else "not as expected"


@dataclass(frozen=True)
class SuiteSummary:
    """The contents of `summary.json`."""

    cases: list[CaseRow]
    format: int = FORMAT

    @property
    def exit_code(self) -> int:
        """1 if any case is not as expected; otherwise 3 if any is undecided or all were skipped; otherwise 0."""
        outcomes = {row.outcome for row in self.cases}
        if "not as expected" in outcomes:
            return 1
        return 3 if "undecided" in outcomes or outcomes == {"skipped"} else 0

    @property
    def total(self) -> str:
        """The number of cases with each outcome, as in "3 as expected, 1 skipped"."""
        counts = Counter(row.outcome for row in self.cases)
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(CaseOutcome) if counts[outcome])


@dataclass(frozen=True)
class SuiteResult:
    """The folder of `repro all`, with its summary and its runs."""

    folder: Path
    summary: SuiteSummary
    runs: dict[str, RunResult]
    """The results of the cases that ran, with their details, by the case's name."""

    def redact(self, text: str) -> str:
        """Return the text without the secrets of this environment or of any case that ran."""
        for case in [result.case for result in self.runs.values()] or [""]:
            text = Redactor(case)(text)
        return text
