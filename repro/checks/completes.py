"""The check `completes`: every rank trains to the end, and would do so on the reporter's GPU."""

import re
from contextlib import suppress
from dataclasses import replace

from repro.analysis.context import CheckContext
from repro.analysis.peak import peak_of, uncounted_bytes
from repro.analysis.rounding import describe_difference
from repro.case.invariants import Bug
from repro.protocol import records
from repro.registry.scales import VIRTUAL_GPU_SCALE
from repro.results.collectives import differing_collectives
from repro.results.failures import Failure, first_failure
from repro.results.finding import CheckResult, Inconclusive, Result, attempt, earlier_wording
from repro.results.output import read_output
from repro.results.reader import LaunchRecords
from repro.results.run_spec import MEMORY, VALUES
from repro.results.variant_records import VariantRecords, depth
from repro.utils.text import count, gigabytes, listing

_USABLE_SHARE = 0.98
"""CUDA reports less than a GPU's nominal size, such as 98.8% of an A100's. So much counts as the same size."""
_FAILED_COMPARISON = re.compile(
    r"^AssertionError: (Tensor-likes|Scalars) are not (close|equal)"
    r"|^ +assert [\w.]*\.(equal|allclose)\(.*\n(?: .*\n)*AssertionError",
    re.MULTILINE,
)
"""Matches the traceback of `torch.testing.assert_close`, or of a script's own assertion that two tensors agree."""
_SAME_MISMATCH = 30
"""A difference that is within this factor of the reported one may be the same, on other random numbers."""
_NEEDS_CUDA = re.compile(r"NVIDIA driver|No CUDA GPUs|only supported with GPUs|_cuda_setDevice")
_STAND_IN_FRAME = re.compile(r'File "[^"]*/repro/worker/(virtual_gpu/|script/(collectives|startup))')


def completes(context: CheckContext) -> CheckResult:
    """Check that every planned launch finished, and that the peak of memory fits on the reporter's GPU."""
    result = attempt(_judge_launches, context)
    if result.failure and result.failure.lacks_gpu_memory:
        result = context.unless_setup_differs(result, context.run.other_gpu)
    other_launch_failed = result.failure and result.failure.launch not in (None, MEMORY)
    return result if other_launch_failed else context.with_virtual_gpu_note(result)


def matches_signature(failure: Failure, bug: Bug | None) -> bool:
    """Return whether a failure is of a kind that the report gives: its error, a hang or a failed comparison."""
    if bug is None:
        return False
    if bug.hangs and (failure.kind == "hang" or failure.collectives):
        return True
    if (
        bug.mismatch
        and failure.kind == "crash"
        and _FAILED_COMPARISON.search(failure.stacks.get(failure.rank or 0, ""))
    ):
        return True
    if bug.error is None:
        return False
    if bug.claims_out_of_memory:
        return failure.lacks_gpu_memory
    # A traceback's unindented lines have qualified names and chained causes. Its indented lines are only source code.
    traceback = failure.stacks.get(failure.rank or 0, "") if failure.kind == "crash" else ""
    if bug.raised_at and " ".join(bug.raised_at.split()) not in " ".join(traceback.split()):
        return False
    text = "\n".join([failure.summary, failure.message, *(line for line in traceback.splitlines() if line[:1] != " ")])
    return bug.error in text or bug.error in earlier_wording(text)


def _judge_launches(context: CheckContext) -> CheckResult:
    """Judge the first launch that did not finish. If all did, compare the peak of memory with the reporter's GPU."""
    variant = context.variant
    for launch in variant.planned:
        if not launch.main.finished:
            failure = replace(first_failure(launch), launch=launch.folder.name)
            result, remark = _blame(failure, launch, context)
            code = "hang" if failure.kind == "timeout" else failure.kind
            return CheckResult(result, failure.summary + remark, code=code, failure=failure)
    bug, watched = context.run.bug, variant.planned[0].job.watches_collectives
    if bug and bug.hangs and watched and (difference := differing_collectives(variant.values)):
        failure = Failure("hang", "it ended only by chance", 0, "script", launch=VALUES, collectives=difference)
        return CheckResult("violated", f"the script ended, but {difference}", code="hang", failure=failure)
    finished = _describe_finished(variant)
    if variant.gpu_memory is None or not variant.is_profiled or variant.profile.job.device == "cpu":
        return CheckResult("held", finished)
    peak, gpu = peak_of(variant), f"the reporter's GPU of {gigabytes(variant.gpu_memory)}"
    if peak.lowest > variant.gpu_memory:
        failure = Failure("would_not_fit", f"it would run out of memory on {gpu}: it needs {peak}")
        return CheckResult("violated", failure.message, code=failure.kind, failure=failure)
    if peak.highest + uncounted_bytes(variant) > variant.gpu_memory:
        return CheckResult("inconclusive", f"{finished}, but {peak} is too near {gpu} to tell")
    return CheckResult("held", finished)


def _blame(failure: Failure, launch: LaunchRecords, context: CheckContext) -> tuple[Result, str]:
    """Return whether a failure counts against the variant, and a remark to add where that needs explaining."""
    if failure.kind == "device_oom":
        return _blame_for_memory(failure, launch, context.variant)
    matches = matches_signature(failure, context.run.bug)
    if failure.is_defect and launch.job.rank_0_only and not matches:
        stand_in = "the virtual GPU" if launch.job.virtual_gpu else "fake collectives"
        return "inconclusive", f"; {stand_in} may be to blame"
    if failure.is_defect and (doubt := _doubt_about_script(failure, launch, context.run.bug, matches)):
        return "inconclusive", f"; {doubt}"
    if failure.kind == "unsupported" and launch.job.device == "cpu" and _NEEDS_CUDA.search(failure.message):
        return "inconclusive", f"; at scale {VIRTUAL_GPU_SCALE.name} a script has GPUs"
    if not matches and _is_error_of_case(failure, launch, context):
        remedy = "mend it, or state it as the bug's `error` if the report has it"
        return "inconclusive", f"; this looks like an error of the case itself, and not of what it tests: {remedy}"
    # A watchdog also gives up on a peer that is only slow, so that counts only if the report says the same.
    is_watchdog = failure.kind == "timeout" and failure.message.startswith("SIGABRT") and failure.is_in_training
    if failure.comparison:
        return "violated" if failure.is_defect else "inconclusive", f"; {describe_difference(failure.comparison)}"
    counts = failure.is_defect or (matches and (is_watchdog or (failure.kind, failure.phase) == ("crash", "build")))
    return "violated" if counts else "inconclusive", ""


def _doubt_about_script(failure: Failure, launch: LaunchRecords, bug: Bug | None, matches: bool) -> str | None:
    """Return why a script's crash or hang may not be what the reporter would see, or None if there is no reason."""
    if bug and bug.mismatch_size and matches:
        if failure.comparison is None:
            return "the difference could not be measured, so it may be far smaller than the reported one"
        if _SAME_MISMATCH * failure.comparison.largest_difference < bug.mismatch_size:
            return (
                f"{describe_difference(failure.comparison)}; the report has a far larger one, {bug.mismatch_size:.2g}"
            )
    if bug and bug.hangs and not matches and "Timed out waiting" in failure.message:
        return "the script's own timeout ended the wait, which may only have been for a slow rank"
    if failure.collectives:
        return None
    if bug and bug.error and not matches and launch.job.watches_collectives and failure.message.startswith("exit code"):
        output = read_output(launch.rank_folders[failure.rank or 0] / records.OUTPUT)
        if bug.error in output:
            return "it printed the report's error, as a test runner would, but that may not be why it failed"
    if launch.job.computes_on_virtual_gpu and failure.kind == "crash":
        if re.search(r"\bSIG[A-Z]{3,4}\b", failure.message):
            return "a signal does not tell the reported crash from one of the virtual GPU"
        if not matches and "gloo" in failure.message.lower():
            return "gloo, which stands in for NCCL, may be to blame"
    if not matches and _STAND_IN_FRAME.search(failure.stacks.get(failure.rank or 0, "")):
        return "the virtual GPU, or the watch on the collectives, may be to blame"
    return None


def _is_error_of_case(failure: Failure, launch: LaunchRecords, context: CheckContext) -> bool:
    """Return whether a crash lies in the case's own files. A compiler can disguise one that the reference shows."""
    if failure.kind != "crash":
        return False
    reference = context.reference.planned[0]
    if context.reference is context.variant or reference.main.finished:
        return failure.is_error_of_case(launch.job.files, reference_finished=context.reference is not context.variant)
    failures = [failure, first_failure(reference)]
    return any(failure.is_error_of_case(launch.job.files, reference_finished=False) for failure in failures)


def _blame_for_memory(failure: Failure, launch: LaunchRecords, variant: VariantRecords) -> tuple[Result, str]:
    """Do the same for running out of GPU memory, which counts only if it would have happened to the reporter too."""
    gpu_memory = variant.gpu_memory
    if launch.job.model.family.trains_itself and not (launch.job.virtual_gpu and launch.job.measuring):
        return "inconclusive", "; to decide that for a script, claim it and run at scale virtual-gpu"
    if launch.job.measuring is None or failure.phase == "record":
        return "inconclusive", "; taking records needs more memory than training does"
    if gpu_memory is None:
        return "inconclusive", "; state the reporter's gpu_memory to decide whether it should fit"
    if launch.job.rank_0_only and variant.ref.has_experts:
        return "inconclusive", "; fake collectives corrupt the routing of an MoE model"
    if launch.job.virtual_gpu:
        return _blame_for_virtual_memory(failure, variant, gpu_memory)
    environment = launch.read(records.RankEnvironment, launch.rank_folders[failure.rank or 0] / records.ENVIRONMENT)
    taken_by_others = max(0, (environment.device_bytes_taken or 0) - records.CONTEXT_BYTES)
    available = (environment.device_bytes or 0) - taken_by_others
    if available >= _USABLE_SHARE * gpu_memory:
        return "violated", ""
    remark = f"; only {gigabytes(available)} of GPU memory was available here"
    remark += f", and the reporter had {gigabytes(gpu_memory)}"
    with suppress(Inconclusive):
        peak = peak_of(variant)
        if peak.lowest > gpu_memory or peak.highest <= gpu_memory:
            return "violated" if peak.lowest > gpu_memory else "held", f"{remark}, where it needs {peak}"
    return "inconclusive", remark


def _blame_for_virtual_memory(failure: Failure, variant: VariantRecords, gpu_memory: int) -> tuple[Result, str]:
    """Do the same on a virtual GPU. What that sets aside for the CUDA context is an estimate, and must not decide."""
    peak = peak_of(variant)
    remark = f"; with no limit it needs {gigabytes(peak.needed)}" if peak.needed else ""
    if max(peak.lowest, peak.allocated + (failure.cached_bytes or 0)) > gpu_memory:
        return "violated", remark
    return "inconclusive", f"{remark}; that is too near the GPU's {gigabytes(gpu_memory)} to tell"


def _describe_finished(variant: VariantRecords) -> str:
    """Return the summary for a variant whose launches all finished, from the first of them."""
    first = variant.planned[0]
    who = count(len(first.main.summaries), "rank")
    if first.job.rank_0_only:
        who = f"a stand-in for rank 0 of {first.job.ranks}"
    if first.job.model.family.trains_itself:
        return f"{who} ran {first.job.model.name} to its end"
    depths = sorted(depth(launch.main) for launch in variant.planned if launch in variant.shallow)
    at_depths = f", at {listing(map(str, depths))} layers" if first in variant.shallow else ""
    return f"{who} finished {count(len(first.main.steps), 'step')}{at_depths}"
