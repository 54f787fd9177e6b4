"""What the reports show of a run besides its verdict: the step-by-step data for charts, the packages and the times."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

from repro.analysis.calibration import ratio
from repro.analysis.comparison import Comparison
from repro.analysis.step_diff import compare_step
from repro.protocol import records
from repro.protocol.records import Stage
from repro.registry import load
from repro.results.finding import Finding, FindingRole, Inconclusive
from repro.results.variant_records import VariantRecords
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.status import candidates

ByStep = dict[int, float]
"""A number for each step, counted from 1."""

_MOST_CHARTED = 6


@dataclass(frozen=True)
class TrainingCurves:
    """The data for the charts of one pass of a variant beside its reference, or of a reference on its own."""

    cell: str | None
    role: FindingRole
    losses: dict[str, list[float]]
    """The loss at each step by variant, with the reference first."""
    ratios_by_check: dict[str, ByStep]
    """For each check that compares values, its error divided by its limit. Anything above 1 is over the limit."""
    ratios_by_layer: dict[Stage, dict[str, ByStep]]
    """For each stage and layer, in the order of the forward, the worst tensor's error divided by its rounding limit."""
    calibrated: bool = False
    """The rounding limits come from a calibration, and not from the defaults."""
    undecided: list[str] = field(default_factory=list)
    """The checks that are inconclusive, whatever their curves show."""


@dataclass
class Details:
    """What the reports need of a run that the verdict does not have."""

    claimed: list[Finding] = field(default_factory=list)
    """The findings that could meet a claim of the report."""
    environments: dict[str, records.RankEnvironment] = field(default_factory=dict)
    """The packages and the device that rank 0 had, by the variant's label."""
    gpu_memory: int | None = None
    """The memory of the reporter's GPU, in bytes."""
    began: float | None = None
    """The Unix time of the first event of the first launch."""
    seconds: float = 0.0
    """The durations of all planned launches, added up."""
    curves: list[TrainingCurves] = field(default_factory=list)
    """The curves of a few passes. Variants with a violation are chosen before the others."""
    curves_left_out: int = 0
    """The number of further passes that have no curves here."""


def details_of(cells: list[CellEvaluator]) -> Details:
    """Collect the details from the evaluated cells of a run, leaving out whatever cannot be read."""
    if not cells:  # A rehearsal has none.
        return Details()
    run, main = cells[0].run, [finding for cell in cells for finding in cell.results if finding.role == "main"]
    claimed = [finding for claim in run.claims for finding in candidates(claim, main)]
    details = Details(claimed, gpu_memory=run.gpu_memory)
    passes = [(cell, variant, role) for cell in cells for variant, role in _passes_to_chart(cell)]
    violating = {finding.label for finding in main if finding.result == "violated"}
    by_priority = sorted(range(len(passes)), key=lambda index: passes[index][1].ref.label not in violating)
    for index in sorted(by_priority[:_MOST_CHARTED]):
        with suppress(Inconclusive):  # The findings say what could not be read.
            details.curves.append(_training_curves(*passes[index]))
    details.curves_left_out = max(0, len(passes) - _MOST_CHARTED)
    for variant in (variant for cell in cells for variant in cell.variants):
        for launch_records in variant.planned:
            with suppress(Inconclusive):
                details.seconds += launch_records.launch.seconds
                details.environments.setdefault(variant.ref.label, launch_records.environment)
                if details.began is None:
                    events = launch_records.read_lines(records.Event, launch_records.rank_folders[0] / records.EVENTS)
                    details.began = events[0].time if events else None
    return details


def _passes_to_chart(cell: CellEvaluator) -> Iterator[tuple[VariantRecords, FindingRole]]:
    """Yield the passes that recorded values. The reference gets charts of its own only if no variant shows it."""
    finished = [variant for variant in cell.variants if _has_values(variant)]
    for variant in [variant for variant in finished if variant is not cell.reference] or finished:
        yield variant, "main"
        further: tuple[FindingRole, ...] = ("control", "float32")
        yield from ((variant, role) for role in further if cell.findings_of(variant, role))


def _has_values(variant: VariantRecords) -> bool:
    with suppress(Inconclusive):
        job = variant.values.job
        return variant.values.main.finished and (job.observes_script or not job.model.family.trains_itself)
    return False


def _training_curves(cell: CellEvaluator, variant: VariantRecords, role: FindingRole) -> TrainingCurves:
    comparison = cell.comparison(variant, role)
    losses = {variant.name: comparison.variant.losses}
    if variant is cell.reference or not comparison.reference.finished:
        return TrainingCurves(variant.ref.cell, role, losses, {}, {})
    by_check, by_stage, calibrated = {}, {}, False
    findings = [finding for finding in cell.findings_of(variant, role) if finding.spec.compares_values]
    for finding in findings:
        with suppress(Inconclusive):
            if curve := _curve_of(finding, cell, variant):
                by_check[finding.check] = {step: _share_of_limit(*point) for step, point in curve.items()}
    with suppress(Inconclusive):
        if not comparison.shape_problems:
            by_stage = {stage: layers for stage in get_args(Stage) if (layers := _by_layer(comparison, stage))}
            calibrated = comparison.noise_floor is not None
    losses = {cell.reference.name: comparison.reference.losses} | losses
    undecided = [finding.check for finding in findings if finding.result == "inconclusive"]
    return TrainingCurves(variant.ref.cell, role, losses, by_check, by_stage, calibrated, undecided)


def _curve_of(finding: Finding, cell: CellEvaluator, variant: VariantRecords) -> dict[int, tuple[float, float]]:
    """Return a finding's error and limit by step. A check with no `curve` gets one point, by default at the end."""
    if finding.value is None and finding.result != "violated":
        return {}
    context = cell.context(finding.spec, variant, finding.role)
    if finding.spec.curve:
        return dict(load(finding.spec.curve)(context, finding))
    step = finding.step or context.comparison.variant.job.training.steps
    return {step: (math.inf if finding.value is None else finding.value, finding.limit or 0)}


def _by_layer(comparison: Comparison, stage: Stage) -> dict[str, ByStep]:
    """Return the worst share of its limit that any tensor of each layer has at each step."""
    layers: dict[str, ByStep] = {}
    for step in range(1, comparison.steps_compared + 1):
        diffs = compare_step(comparison, step, stage)
        for diff in reversed(diffs) if stage == "gradients" else diffs:
            by_step = layers.setdefault(_layer_of(diff.name, stage), {})
            by_step[step] = max(by_step.get(step, 0.0), _share_of_limit(diff.error, diff.limit))
    return layers


def _layer_of(name: str, stage: Stage) -> str:
    """Return the numbered block that a module or parameter is in, such as `transformer.h.3`, or else its module."""
    if block := re.match(r"(.*?\.)??\d+(?=\.|$)", name):
        return block[0]
    return name if stage == "forward" else name.rpartition(".")[0] or name


def _share_of_limit(error: float, limit: float) -> float:
    return ratio(error, limit) if math.isfinite(error) else math.inf
