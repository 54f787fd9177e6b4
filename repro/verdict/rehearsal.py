"""Says what a rehearsal of scale `full` got through. It never says whether the reported bug is there."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from repro.checks.completes import matches_signature
from repro.protocol import records
from repro.registry.checks import COMPLETES
from repro.results.failures import Failure, first_failure
from repro.results.finding import Finding, Inconclusive, Result
from repro.results.reader import LaunchRecords
from repro.results.run_spec import RunSpec
from repro.results.variant_records import VariantRecords
from repro.utils.text import count, listing

_GPU_PACKAGES = ("nvfuser", "nvidia-cudnn-frontend", "nvidia-nccl", "triton")
_NOT_SHOWN = (
    "a rehearsal does not try the driver, the GPUs' kernels, NCCL's own connections or the model's full size; "
    "`repro doctor --site` checks the driver and NCCL"
)


@dataclass(frozen=True)
class Rehearsal:
    """What came of running the plan of scale `full` on virtual GPUs."""

    ok: bool
    """Whether every launch trained to its end, or until it failed in a way that the case's report describes."""
    worked: list[str]
    """What was seen to work, in words. The wording may change between releases."""
    problems: list[str]
    """What kept a launch from getting that far, in words."""

    @property
    def reason(self) -> str:
        """The reason why the status of the run is inconclusive."""
        outcome = "the rehearsal worked" if self.ok else "the rehearsal failed"
        return f"{outcome}, and gives no verdict on the bug"


@dataclass(frozen=True)
class RehearsalResult:
    """The parts of a verdict that a rehearsal fills in."""

    rehearsal: Rehearsal
    findings: list[Finding]
    """One finding of `completes` for each variant, which holds if its launches finished and is never violated."""
    failures: dict[str, Failure]
    notes: list[str]


def judge_rehearsal(run: RunSpec, variants: list[VariantRecords]) -> RehearsalResult:
    """Return what the launches of a rehearsal show of the site and the case."""
    findings, failures, problems = [], {}, []
    worked: list[str] = []
    for variant in variants:
        ref, is_problem = variant.ref, True
        try:
            if failure := _failure_of(variant):
                failures[ref.label], summary = failure, failure.summary
                is_problem = not _may_be_the_bug(failure, run)
                summary += "" if is_problem else "; only a real run can tell whether that is the reported failure"
            else:
                summary, is_problem = listing(map(_describe_finished, _launches_of(variant))), False
            if not is_problem:
                worked += _what_worked(variant.planned[0])
        except Inconclusive as error:
            summary, is_problem = str(error), True
        problems += [f"{ref.label}: {summary}"] if is_problem else []
        result: Result = "inconclusive" if is_problem or ref.label in failures else "held"
        findings.append(Finding(COMPLETES.name, ref.variant, ref.cell, "main", result, summary, None, None))
    rehearsal = Rehearsal(not problems, list(dict.fromkeys(worked)), problems)
    notes = dict.fromkeys(note for variant in variants for note in _notes_on(variant))
    return RehearsalResult(rehearsal, findings, failures, [*notes, _NOT_SHOWN])


def _launches_of(variant: VariantRecords) -> list[LaunchRecords]:
    return [*variant.planned, *(launch for launch in (variant.saved, variant.resumed) if launch.folder.exists())]


def _failure_of(variant: VariantRecords) -> Failure | None:
    """Return the failure of the variant's first launch that did not finish all its passes."""
    for launch in _launches_of(variant):
        if not (launch.main.finished and launch.exited_cleanly):
            return replace(first_failure(launch), launch=launch.folder.name)
    return None


def _may_be_the_bug(failure: Failure, run: RunSpec) -> bool:
    """Return whether training failed as the report says it does, which is no fault of the site or the case."""
    return failure.is_defect and matches_signature(failure, run.bug)


def _describe_finished(launch: LaunchRecords) -> str:
    """Describe a launch that finished. Reading its steps and weights shows that the ranks' records arrived whole."""
    job, ranks = launch.job, count(len(launch.main.summaries), "rank")
    if job.model.family.trains_itself:
        return f"{ranks} ran {job.model.name} to its end"
    tensors = "" if job.measuring else f" and recorded {count(len(launch.main.snapshot('end')), 'tensor')}"
    return f"{ranks} took {count(len(launch.main.steps), 'step')} for {launch.folder.name}{tensors}"


def _what_worked(launch: LaunchRecords) -> Iterator[str]:
    """Yield what the records of a launch that began training show of its nodes, its devices and its packages."""
    nodes = launch.launch.nodes or [records.Node("this machine", list(range(launch.job.processes)))]
    started = f"{count(len(nodes), 'node')} started" + (" in the image" if launch.launch.images else "")
    yield f"{started}, with {count(len(nodes[0].ranks), 'rank')} each, and sent back the ranks' records"
    environments = [
        launch.read(records.RankEnvironment, folder / records.ENVIRONMENT) for folder in launch.rank_folders
    ]
    if not launch.job.model.family.trains_itself:  # A script chooses its own devices and backend.
        for node in nodes:
            numbers = [environments[rank].device_index for rank in node.ranks]
            if numbers != list(range(len(node.ranks))):
                raise Inconclusive(f"the ranks of {node.name} took the devices {numbers}, and not one each")
        yield f"each rank took a GPU of its own, and joined a group of {launch.job.ranks} with the backend nccl"
    packages = environments[0].packages.items()
    on_gpu = [f"{name} {version}" for name, version in packages if name.replace("_", "-").startswith(_GPU_PACKAGES)]
    if on_gpu:
        yield f"the stack has these packages for GPUs: {', '.join(on_gpu)}"


def _notes_on(variant: VariantRecords) -> Iterator[str]:
    """Yield what stood in for what, and any executor of Thunder that the real run would lack."""
    if variant.executors_missing:
        yield f"{variant.name} would run without {listing(variant.executors_missing)}, which the stack lacks"
    for launch in variant.planned:
        with suppress(Inconclusive):  # The findings say what could not be read.
            yield from launch.read_lines(str, launch.rank_folders[0] / records.STAND_INS)
            if launch.job.uses_thunder:
                yield "Thunder's executors with kernels of their own, such as nvfuser and cudnn, were left unused"
