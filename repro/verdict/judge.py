"""Judges a whole run: it evaluates each cell, and then derives the status and the cause."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from repro.analysis.memory import MemoryRow
from repro.analysis.rounding import Assessment, describe_difference, is_rounding
from repro.case.invariants import Claim, ScaleName
from repro.checks.completes import matches_signature
from repro.protocol.job import FORMAT
from repro.protocol.records import Image
from repro.registry.checks import COMPLETES
from repro.results.failures import Failure
from repro.results.finding import Cause, Finding, Inconclusive, Status
from repro.results.output import shown_output
from repro.results.reader import LaunchRecords
from repro.results.run_spec import RunSpec, StackMatch
from repro.results.variant_records import VariantRecords
from repro.utils.text import listing
from repro.verdict.cause import cause_of
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.rehearsal import Rehearsal, judge_rehearsal
from repro.verdict.status import candidates, decide, deciding


@with_config(ConfigDict(use_attribute_docstrings=True))
@dataclass(frozen=True)
class Verdict:
    """The result of a run, as `verdict.json` stores it and `--json` prints it."""

    format: int
    """The version of this format. Keys may be added without a new version."""
    case: str
    """The name of the case."""
    scale: ScaleName
    """The scale at which it ran."""
    stack_match: StackMatch
    """How closely the packages of the run match those that the case names."""
    status: Status
    """Whether the reported bug was reproduced."""
    as_expected: bool
    """Whether the status is `reproduced` for a case with a bug, and `not_reproduced` without one or with `--fixed`."""
    reason: str
    """The reason for the status in words. The wording may change between releases."""
    findings: list[Finding]
    """The result of each check for each variant."""
    cause: Cause | None
    """The explanation of the most important violation, or null if nothing is violated."""
    failures: dict[str, Failure]
    """The launches that failed, by `variant` or by `cell/variant`."""
    memory: list[MemoryRow]
    """A row for each variant that has a measured or a reported peak of GPU memory."""
    devices: list[str]
    """The GPUs that ranks ran on, or the CPUs if no rank had a GPU."""
    notes: list[str]
    """What ran otherwise than the case asked, and where the limits came from."""
    images: list[Image]
    """The container images that ranks ran in."""
    output: dict[str, dict[int, str]] = field(default_factory=dict)
    """The last lines that a script printed, by variant and by rank."""
    assessment: Assessment | None = None
    """What the reproduced failure amounts to if that is less than a defect, and otherwise null."""
    rehearsal: Rehearsal | None = None
    """What worked, if the run was a rehearsal, and otherwise null. The status of a rehearsal is always inconclusive."""

    @property
    def exit_code(self) -> int:
        """The exit code of the command that gave this verdict."""
        if self.rehearsal:
            return 0 if self.rehearsal.ok else 3
        return 3 if self.status == "inconclusive" else 0 if self.as_expected else 1


class _SchemaWithNonFiniteFloats(GenerateJsonSchema):
    """Describes floats as `to_jsonable` writes them: NaN and the infinities, which JSON lacks, are strings."""

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"enum": ["nan", "inf", "-inf"]}]}


def verdict_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of `verdict.json`. Its descriptions are the docstrings of the dataclasses' fields."""
    schema = TypeAdapter(Verdict).json_schema(schema_generator=_SchemaWithNonFiniteFloats)
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema}


def judge(run: RunSpec, records: Path) -> Verdict:
    """Return the verdict on a run, given its folder of records."""
    return examine(run, records)[0]


def examine(run: RunSpec, records: Path) -> tuple[Verdict, list[CellEvaluator]]:
    """Return the verdict on a run together with its evaluated cells, from which the charts are drawn."""
    variants = [VariantRecords(ref, records, run.gpu_memory) for ref in run.units]
    if run.is_rehearsal:
        return _verdict_of_rehearsal(run, variants), []
    by_cell = groupby(variants, key=lambda variant: variant.ref.cell)
    cells = {name: CellEvaluator(run, list(group)) for name, group in by_cell}
    findings = [finding for cell in cells.values() for finding in cell.results]
    failures = {label: failure for cell in cells.values() for label, failure in cell.failures.items()}
    notes = list(dict.fromkeys(note for cell in cells.values() for note in cell.notes))
    caveats = list(dict.fromkeys([*run.doubts, *(caveat for cell in cells.values() for caveat in cell.caveats)]))

    main = deciding(findings, run.claims)
    caveats += [gap for claim in run.claims for gap in _gaps(claim, main, cells)]
    unjudged = {invariant.check for invariant in run.invariants} - {finding.check for finding in main}
    caveats += [f"{check} had no two variants to compare" for check in sorted(unjudged)]
    with_signature = {label for label, failure in failures.items() if matches_signature(failure, run.bug)}
    status, reason = decide(main, run.bug, with_signature, caveats)
    if status == "not_reproduced" and (partial := _only_in_part(findings, cells)):
        reason += f"; {partial} only for the steps that the findings state"
    assessment = _assess([failures[label] for label in sorted(with_signature)]) if status == "reproduced" else None
    if assessment:
        reason += ", but it is only rounding"
    cause = None
    if violation := _violation_to_explain(main, run):
        try:
            cause = cause_of(cells[violation.cell], violation)
        except Inconclusive as error:
            notes.append(f"the cause could not be found: {error}")
    launches = [launch for variant in variants for launch in variant.planned]
    verdict = Verdict(
        format=FORMAT,
        case=run.case,
        scale=run.scale,
        stack_match=run.stack_match,
        status=status,
        as_expected=status == run.expected,
        reason=reason,
        findings=findings,
        cause=cause,
        failures=failures,
        memory=[row for cell in cells.values() for row in cell.memory],
        devices=_devices(launches),
        notes=notes,
        images=_images(launches),
        output=_output(variants),
        assessment=assessment,
    )
    return verdict, list(cells.values())


def _verdict_of_rehearsal(run: RunSpec, variants: list[VariantRecords]) -> Verdict:
    result, launches = judge_rehearsal(run, variants), [launch for variant in variants for launch in variant.planned]
    return Verdict(
        format=FORMAT,
        case=run.case,
        scale=run.scale,
        stack_match=run.stack_match,
        status="inconclusive",
        as_expected=False,
        reason=result.rehearsal.reason,
        findings=result.findings,
        cause=None,
        failures=result.failures,
        memory=[],
        devices=_devices(launches),
        notes=result.notes,
        images=_images(launches),
        output=_output(variants),
        rehearsal=result.rehearsal,
    )


def _gaps(claim: Claim, findings: list[Finding], cells: dict[str | None, CellEvaluator]) -> Iterator[str]:
    """Yield a caveat for each pass that does not cover what the claim is about."""
    for finding in (finding for finding in candidates(claim, findings) if finding.result == "held"):
        result, who = cells[finding.cell].results[finding], f"{finding.check} for {finding.label}"
        if result.gap:
            yield f"{who} does not cover the whole claim: {result.gap}"
        elif unseen := result.uncovered & {claim.tensor} if claim.tensor else result.presumed_noise:
            yield f"{who} could not have told an error in {min(unseen)} from rounding: state rtol to decide"


def _only_in_part(findings: list[Finding], cells: dict[str | None, CellEvaluator]) -> str:
    """Return the names of the checks that held for some variant with a gap, in the finest dtype that was tried."""
    finest = {(finding.label, finding.check): finding for finding in findings if finding.role != "control"}
    checks = [finding.check for finding in finest.values() if cells[finding.cell].results[finding].gap]
    return listing(dict.fromkeys(checks)) if checks else ""


def _violation_to_explain(findings: list[Finding], run: RunSpec) -> Finding | None:
    """Choose a failed launch or a claimed violation first, then one of values, then of memory or time, then any."""
    claimed = [finding for claim in run.claims for finding in candidates(claim, findings)]
    violated = [finding for finding in findings if finding.result == "violated"]
    over_peak = {finding.label for finding in violated if finding.spec.limits_peak_memory and finding in claimed}

    def priority(finding: Finding) -> tuple[bool, bool, bool, bool]:
        # A claimed violation of the peak explains running out of memory too, and compares with the reference.
        failed = finding.spec is COMPLETES and finding.label not in over_peak
        return failed or finding in claimed, failed, finding.spec.compares_values, "profile" in finding.spec.needs

    return max(violated, key=priority, default=None)


def _assess(failures: list[Failure]) -> Assessment | None:
    """Return an assessment if every failure that the report claims is a comparison that fails by rounding alone."""
    comparisons = [failure.comparison for failure in failures if failure.comparison and is_rounding(failure.comparison)]
    if not failures or len(comparisons) < len(failures):
        return None
    return Assessment(
        "rounding", f"The script's comparison fails by rounding alone: {describe_difference(comparisons[0])}."
    )


def _output(variants: list[VariantRecords]) -> dict[str, dict[int, str]]:
    output = {}
    for variant in variants:
        with suppress(Inconclusive):
            if variant.values.job.model.family.trains_itself and (texts := shown_output(variant.values)):
                output[variant.ref.label] = texts
    return output


def _images(launches: list[LaunchRecords]) -> list[Image]:
    images = []
    for launch_records in launches:
        with suppress(Inconclusive):
            images += launch_records.launch.images
    return list(dict.fromkeys(images))


def _devices(launches: list[LaunchRecords]) -> list[str]:
    """Return the GPUs that ranks ran on, or the CPUs if none did."""
    devices: dict[str, set[str]] = {"cpu": set(), "cuda": set()}
    for launch in launches:
        with suppress(Inconclusive):
            devices[launch.job.device].add(launch.environment.device)
    return sorted(devices["cuda"] or devices["cpu"])
