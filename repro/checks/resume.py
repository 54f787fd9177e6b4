"""The check `resume`: fresh processes that load a distributed checkpoint go on as the uninterrupted training did."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from repro.analysis.comparison import equal
from repro.analysis.context import CheckContext
from repro.analysis.repetition import compare_repetition
from repro.checks.completes import matches_signature
from repro.protocol.records import CHECKPOINT_STATE, CheckpointState, Snapshot
from repro.results.failures import first_failure
from repro.results.finding import CheckResult, Inconclusive
from repro.results.reader import LaunchRecords, PassRecords
from repro.results.resumed import InterruptedRecords
from repro.results.tensors import FullTensor
from repro.utils.text import count, listing

_MOST_SUSPECTS = 3
"""Of several things that no checkpoint holds, any may be the cause, so this many are named."""


@dataclass(frozen=True)
class _LostState:
    """Something that the ranks had when they saved, and did not have again after loading."""

    code: str
    text: str
    tensor: str | None = None
    is_in_checkpoint: bool = True
    """The checkpoint should have held it. Anything else may be a cache, and counts only if the training diverges."""


def resume(context: CheckContext) -> CheckResult:
    """Compare the state after loading with the state before saving, and the later steps with the uninterrupted ones."""
    variant, whole = context.variant, context.variant.values.main
    if not all(tensor.finite() for tensor in whole.snapshot("end").values()):
        raise Inconclusive("the trained weights are not finite")
    if failure := _failure_of(variant.saved, context) or _failure_of(variant.resumed, context):
        return failure
    saved, resumed = variant.saved.main, variant.resumed.main
    step, lost = saved.job.training.steps, list(_lost_state(saved, resumed))
    where = f"the checkpoint of step {step}"
    if saved.job.ranks != resumed.job.ranks:
        where += f", saved on {count(saved.job.ranks, 'rank')} and loaded on {resumed.job.ranks},"
    runs = replace(context.comparison, reference=whole, variant=InterruptedRecords(saved, resumed))
    result = compare_repetition(runs, "the resumed run")
    if result.step is not None and result.step <= step and result.result != "held":
        result = CheckResult(
            "inconclusive", f"the training is not repeatable even before the checkpoint: {result.summary}"
        )
    diverges = result.result == "violated"
    if causes := [state for state in lost if state.is_in_checkpoint] or (lost if diverges else []):
        first, named = causes[0], 1 if causes[0].is_in_checkpoint else _MOST_SUSPECTS
        more = f" (and {len(causes) - named} more)" if causes[named:] else ""
        summary = f"{where} loses {listing(state.text for state in causes[:named])}{more}"
        summary += f"; {result.summary}" if diverges else ""
        return CheckResult.exact(summary, len(causes), step=step, tensor=first.tensor, code=first.code, kind="export")
    if lost and (result.result != "held" or runs.unequal_tensors("end")):
        raise Inconclusive(f"{where} does not hold {lost[0].text}, which may matter: {result.summary}")
    return replace(result, summary=f"{where} restores the state, {'but' if diverges else 'and'} {result.summary}")


def _failure_of(launch: LaunchRecords, context: CheckContext) -> CheckResult | None:
    """Return the violation if a launch failed because of the checkpoint. Raise `Inconclusive` if it did otherwise."""
    if launch.main.finished:
        return None
    failure, loads = first_failure(launch), launch is context.variant.resumed
    in_checkpoint = failure.phase == "checkpoint"
    has_loaded = loads and failure.step is not None
    is_reported = matches_signature(failure, context.run.bug)
    is_typo = (
        not is_reported and failure.is_defect and failure.is_error_of_case(launch.job.files, reference_finished=False)
    )
    if is_typo or not (failure.is_defect and (in_checkpoint or has_loaded)):
        raise Inconclusive(f"the checkpoint could not be {'loaded' if loads else 'saved'}: {failure.summary}")
    code = "failed_after_loading" if has_loaded else "load_failed" if loads else "save_failed"
    when = "after loading" if has_loaded else "as it loaded" if loads else "as it saved"
    summary = f"{when} the checkpoint, {replace(failure, phase=failure.phase if has_loaded else None).summary}"
    return CheckResult.exact(summary, 1, step=failure.step, code=code, kind="export", raw_error=failure.message)


def _lost_state(saved: PassRecords, resumed: PassRecords) -> Iterator[_LostState]:
    """Yield all that differs between the moment before saving and the moment after loading."""
    before, after = (side.by_rank(CheckpointState, CHECKPOINT_STATE) for side in (saved, resumed))

    def changed(at_save: Snapshot, at_load: Snapshot) -> list[str]:
        loaded = resumed.snapshot(at_load)
        return [name for name, tensor in saved.snapshot(at_save).items() if not _is_restored(loaded.get(name), tensor)]

    yield from (_LostState("lost_weight", f"the weight {name}", name) for name in changed("end", "start"))
    for name in changed("end_buffers", "buffers"):
        yield _LostState("lost_buffer", f"the buffer {name}", name, name in before[0].persistent_buffers)
    for name in changed("optimizer_state", "optimizer_state"):
        key, _, parameter = name.partition(":")
        yield _LostState("lost_optimizer_state", f"the optimizer's {key} of {parameter}", parameter)
    counts = {name: steps for state in before for name, steps in state.step_counts.items()}
    loaded_counts = [(name, steps) for state in after for name, steps in state.step_counts.items() if name in counts]
    for name, steps in dict.fromkeys(pair for pair in loaded_counts if pair[1] != counts[pair[0]]):
        text = f"the optimizer's step count of {name}, which is {steps:g} and not {counts[name]:g}"
        yield _LostState("lost_step_count", text, name)
    for rank, (was, now) in enumerate(zip(before, after, strict=False)):
        if len(before) == len(after) and was.global_random != now.global_random:
            yield _LostState("lost_random_state", f"the random state of rank {rank}")
        for name in (name for name in was.module_random if was.module_random[name] != now.module_random.get(name)):
            yield _LostState("lost_random_state", f"the random state of {name} on rank {rank}", name, False)


def _is_restored(loaded: FullTensor | None, saved: FullTensor) -> bool:
    """Return whether the values came back. Of copies that differed between the ranks, a checkpoint keeps any one."""
    if loaded is None:
        return False
    if loaded.first.is_sampled or loaded.first.shape != saved.first.shape:
        return len(saved.replicas) > 1 or equal(loaded, saved)
    kept = saved.replicas
    return all(any(np.array_equal(replica, one, equal_nan=True) for one in kept) for replica in loaded.replicas) or (
        bool(saved.pooled) and len(kept) > 1  # A pooled snapshot has only two of the copies.
    )
