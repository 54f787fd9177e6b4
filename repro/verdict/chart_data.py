"""How training went, step by step: the figures behind the findings, for charts.

What reports show of a run besides its verdict.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

from repro.analysis.comparison import Comparison
from repro.analysis.step_diff import compare_step
from repro.analysis.tolerance import tolerance
from repro.checks.loss import loss_limit
from repro.checks.table import VALUE_CHECKS
from repro.protocol import records
from repro.protocol.job import Role
from repro.protocol.records import Stage
from repro.results.finding import Finding, Inconclusive
from repro.results.variant_records import VariantRecords
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.status import candidates

ByStep = dict[int, float]


@dataclass(frozen=True)
class TrainingCurves:
    """Of a variant beside its reference; or of a reference that has no variant to show."""

    cell: str | None
    role: Role
    losses: dict[str, list[float]]
    """By variant, the reference first."""
    shares: dict[str, ByStep]
    """By check: its error over the limit that its finding has for that step."""
    departures: dict[Stage, dict[str, ByStep]]
    """By layer, in the order of the forward: its worst tensor's error over what rounding explains."""
    calibrated: bool = False
    undecided: list[str] = field(default_factory=list)
    """The checks that are inconclusive, whatever their shares."""


def training_curves(cells: list[CellEvaluator], most: int) -> tuple[list[TrainingCurves], int]:
    """No more than `most`, those with a violation before the others, and how many are left out."""
    wanted = [(cell, *each) for cell in cells for each in _trained(cell)]

    def is_sound(index: int) -> bool:
        cell, subject, _ = wanted[index]
        return all(each.result != "violated" for each in cell.findings_of(subject, "main"))

    courses = []
    for index in sorted(sorted(range(len(wanted)), key=is_sound)[:most]):
        with suppress(Inconclusive):  # The findings say what could not be read.
            courses.append(_course(*wanted[index]))
    return courses, max(0, len(wanted) - most)


def _trained(cell: CellEvaluator) -> Iterator[tuple[VariantRecords, Role]]:
    finished = [each for each in cell.subjects if _has_values(each)]
    for subject in finished[1:] if finished[1:] and finished[0] is cell.subjects[0] else finished:
        yield subject, "main"
        if cell.findings_of(subject, "control"):
            yield subject, "control"


def _has_values(subject: VariantRecords) -> bool:
    with suppress(Inconclusive):
        return subject.values.passes["main"].finished and subject.values.job.model.kind != "script"
    return False


def _course(cell: CellEvaluator, subject: VariantRecords, role: Role) -> TrainingCurves:
    pair, own = cell.pair(subject, role), {subject.name: subject.values.passes[role].losses}
    if subject is cell.subjects[0] or not pair.reference.finished:
        return TrainingCurves(subject.unit.cell, role, own, {}, {})
    shares, departures, calibrated = {}, {}, False
    findings = [each for each in cell.findings_of(subject, role) if each.check in VALUE_CHECKS]
    for finding in findings:
        with suppress(Inconclusive):
            shares[finding.check] = _shares(pair, finding, cell)
    with suppress(Inconclusive):
        if not pair.shape_problems:
            departures = {stage: found for stage in get_args(Stage) if (found := _departures(pair, stage))}
            calibrated = pair.yardstick is not None
    losses = {pair.reference.name: pair.reference.losses} | own
    drawn: dict[str, ByStep] = {check: each for check, each in shares.items() if each}
    undecided: list[str] = [each.check for each in findings if each.result == "inconclusive"]
    return TrainingCurves(subject.unit.cell, role, losses, drawn, departures, calibrated, undecided)


def _shares(pair: Comparison, finding: Finding, cell: CellEvaluator) -> ByStep:
    """Nothing where the check was left undecided before any figure."""
    if finding.result == "inconclusive" and finding.value is None:
        return {}
    if finding.check == "loss":
        limits = tolerance(pair, next(each for each in cell.question.invariants if each.check == "loss"))
        both = enumerate(zip(pair.variant.losses, pair.reference.losses, strict=True), 1)
        return {n: _over(abs(a - b), loss_limit(pair, limits, n, b)) for n, (a, b) in both if math.isfinite(b)}
    if finding.check == "gradients" and finding.limit_from == "calibration":
        steps = ((n, compare_step(pair, n, "gradients")) for n in range(1, pair.steps_compared + 1))
        return {n: max(_over(each.error, each.limit) for each in found) for n, found in steps if found}
    step = 1 if finding.check == "gradients" else pair.variant.job.training.steps
    return {step: _over(math.inf if finding.value is None else finding.value, finding.limit or 0)}


def _departures(pair: Comparison, stage: Stage) -> dict[str, ByStep]:
    layers: dict[str, ByStep] = {}
    for step in range(1, pair.steps_compared + 1):
        compared = compare_step(pair, step, stage)
        for each in reversed(compared) if stage == "gradients" else compared:
            own = layers.setdefault(_layer(each.name, stage), {})
            own[step] = max(own.get(step, 0.0), _over(each.error, each.limit))
    return layers


def _layer(name: str, stage: Stage) -> str:
    """The numbered block that it is in, or else its module."""
    if block := re.match(r"(.*?\.)??\d+(?=\.|$)", name):
        return block[0]
    return name if stage == "forward" else name.rpartition(".")[0] or name


def _over(error: float, limit: float) -> float:
    if not math.isfinite(error):
        return math.inf
    return error / limit if limit else math.inf if error else 0.0


MOST_COURSES = 6


@dataclass
class Details:
    claimed: list[Finding] = field(default_factory=list)
    """Those that could meet a claim of the report."""
    environments: dict[str, records.RankEnvironment] = field(default_factory=dict)
    """By variant: what its rank 0 found installed."""
    card: int | None = None
    """The size of the reporter's."""
    began: float | None = None
    seconds: float = 0.0
    """Of all launches together."""
    courses: list[TrainingCurves] = field(default_factory=list)
    courses_left_out: int = 0


def details_of(cells: list[CellEvaluator]) -> Details:
    bug, main = cells[0].question.bug, [each for cell in cells for each in cell.findings if each.role == "main"]
    details = Details([each for claim in (bug.claims if bug else []) for each in candidates(claim, main)])
    details.card = cells[0].question.gpu_memory
    details.courses, details.courses_left_out = training_curves(cells, MOST_COURSES)
    for subject in (each for cell in cells for each in cell.subjects):
        for launched in subject.planned:
            with suppress(Inconclusive):
                details.seconds += launched.launch.seconds
                details.environments.setdefault(subject.unit.label, launched.environment)
                if details.began is None:
                    events = launched.read_lines(records.Event, launched.rank_folders[0] / records.EVENTS)
                    details.began = events[0].time if events else None
    return details
