"""Judges a whole run: its cells, then the status and the cause."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from repro.analysis.memory_rows import MemoryRow
from repro.case.invariants import ScaleName
from repro.checks.completes import matches_signature
from repro.checks.table import MEASURED_CHECKS, VALUE_CHECKS
from repro.protocol.job import FORMAT
from repro.protocol.records import Image
from repro.results.failures import Failure
from repro.results.finding import Cause, Finding, Inconclusive, Status
from repro.results.run_spec import RunSpec, StackMatch
from repro.results.variant_records import VariantRecords
from repro.verdict.cause import cause_of
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.status import candidates, decide


@with_config(ConfigDict(use_attribute_docstrings=True))
@dataclass(frozen=True)
class Verdict:
    format: int
    case: str
    scale: ScaleName
    stack_match: StackMatch
    status: Status
    as_expected: bool
    reason: str
    findings: list[Finding]
    cause: Cause | None
    failures: dict[str, Failure]
    """By variant, or by `cell/variant`."""
    memory: list[MemoryRow]
    devices: list[str]
    notes: list[str]
    images: list[Image]

    @property
    def exit_code(self) -> int:
        return 3 if self.status == "inconclusive" else 0 if self.as_expected else 1


class _SchemaWithNonFiniteFloats(GenerateJsonSchema):
    """Describes floats as `to_jsonable` writes them: NaN and the infinities, which JSON lacks, are strings."""

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"enum": ["nan", "inf", "-inf"]}]}


def verdict_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of `verdict.json`. Its descriptions are the docstrings of the dataclasses."""
    schema = TypeAdapter(Verdict).json_schema(schema_generator=_SchemaWithNonFiniteFloats)
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema}


def judge(question: RunSpec, records: Path) -> Verdict:
    return examine(question, records)[0]


def examine(question: RunSpec, records: Path) -> tuple[Verdict, list[CellEvaluator]]:
    """The verdict, and all that it was worked out from."""
    subjects = [VariantRecords(unit, records, question.gpu_memory) for unit in question.units]
    by_cell = groupby(subjects, key=lambda each: each.unit.cell)
    cells = {name: CellEvaluator(question, list(group)).judge() for name, group in by_cell}
    findings = [each for cell in cells.values() for each in cell.findings]
    failures = {label: each for cell in cells.values() for label, each in cell.failures.items()}
    notes = list(dict.fromkeys(each for cell in cells.values() for each in cell.notes))
    doubts = list(dict.fromkeys([*question.doubts, *(each for cell in cells.values() for each in cell.doubts)]))

    main = [each for each in findings if each.role == "main"]
    unjudged = {each.check for each in question.invariants} - {each.check for each in main}
    doubts += [f"{check} had no two variants to compare" for check in sorted(unjudged)]
    with_signature = {label for label, each in failures.items() if matches_signature(each, question.bug)}
    quoted = {finding: answer.quoted for cell in cells.values() for finding, answer in cell.answers.items()}
    status, reason = decide(main, question.bug, with_signature, doubts, quoted)
    cause = None
    if telling := _most_telling(main, question):
        try:
            cause = cause_of(cells[telling.cell], telling)
        except Inconclusive as error:
            notes.append(f"the cause could not be found: {error}")
    verdict = Verdict(
        format=FORMAT,
        case=question.case,
        scale=question.scale,
        stack_match=question.stack_match,
        status=status,
        as_expected=status == question.expected,
        reason=reason,
        findings=findings,
        cause=cause,
        failures=failures,
        memory=[row for cell in cells.values() for row in cell.memory],
        devices=_devices(subjects),
        notes=notes,
        images=_images(subjects),
    )
    return verdict, list(cells.values())


def _most_telling(findings: list[Finding], question: RunSpec) -> Finding | None:
    """The violation to explain: a claimed one or a failure first, then values, measurements and shapes."""
    claimed = [each for claim in (question.bug.claims if question.bug else []) for each in candidates(claim, findings)]
    past_a_claimed_ceiling = {
        finding.label for finding in claimed if (finding.check, finding.result) == ("peak_memory", "violated")
    }

    def order(finding: Finding) -> tuple[bool, bool, bool, bool]:
        # Running out of memory is told by the peak's finding too, which has the reference to compare with.
        failed = finding.check == "completes" and finding.label not in past_a_claimed_ceiling
        return failed or finding in claimed, failed, finding.check in VALUE_CHECKS, finding.check in MEASURED_CHECKS

    return max((each for each in findings if each.result == "violated"), key=order, default=None)


def _images(subjects: list[VariantRecords]) -> list[Image]:
    images = []
    for launched in (each for subject in subjects for each in subject.planned):
        with suppress(Inconclusive):
            images += launched.launch.images
    return list(dict.fromkeys(images))


def _devices(subjects: list[VariantRecords]) -> list[str]:
    """Return the GPUs that ranks ran on, or the CPUs if none did."""
    devices: dict[str, set[str]] = {"cpu": set(), "cuda": set()}
    for launched in (each for subject in subjects for each in subject.planned):
        with suppress(Inconclusive):
            devices[launched.job.device].add(launched.environment.device)
    return sorted(devices["cuda"] or devices["cpu"])
