"""The check `finite`: no loss, gradient, weight, buffer or state of the optimizer is NaN or infinite, on any rank."""

import math
from dataclasses import replace

from repro.analysis.context import CheckContext
from repro.analysis.coverage import covering_history
from repro.analysis.step_diff import on_ranks
from repro.protocol.records import NonfiniteState
from repro.registry.checks import CauseKind
from repro.results.finding import CheckResult
from repro.results.reader import PassRecords


def finite(context: CheckContext) -> CheckResult:
    """Report the first value that is not finite, in the order in which they were computed."""
    values = context.comparison.variant
    _ = values.losses  # This raises if the loss of a script was not seen.
    losses = ((record.step, rank, record.loss) for step in values.steps for rank, record in enumerate(step))
    bad_loss = next(((step, rank) for step, rank, loss in losses if not math.isfinite(loss)), None)
    states = [(summary.nonfinite_state, rank) for rank, summary in enumerate(values.summaries)]
    bad_state = min(((state, rank) for state, rank in states if state), key=lambda pair: pair[0].step, default=None)
    for step, stage, rows in values.timeline():
        if bad_state and bad_state[0].step < step:
            return _nonfinite_state(*bad_state)
        bad = [row for row in rows if not row.finite]
        if stage == "forward" and bad_loss and bad_loss[0] == step:
            # An output may rightly hold an infinity, as a mask does, so outputs only locate a loss that is not finite.
            # After step 1, only an output that was finite at step 1 can be to blame.
            fresh = [row for row in bad if step == 1 or values.history.row(1, stage, row.entry.name).finite]
            return _nonfinite_loss(values, *bad_loss, fresh[0].entry.name if fresh else None)
        if stage != "forward" and bad:
            name, ranks = bad[0].entry.name, on_ranks(bad[0], values.job.ranks)
            what = f"the gradient of {name}" if stage == "gradients" else name
            when = f"at step {step}" if step else "before step 1"
            summary = f"{when}, {what} is not finite{ranks}; {len(bad)} of {len(rows)} tensors are not"
            code = "nonfinite_gradient" if stage == "gradients" else "nonfinite_weight"
            kind: CauseKind = stage if step else "initial_weights"
            return CheckResult.exact(summary, len(bad), step=step, tensor=name, code=code, kind=kind)
    if bad_state and not (bad_loss and bad_loss[0] <= bad_state[0].step):
        return _nonfinite_state(*bad_state)
    if bad_loss:
        return _nonfinite_loss(values, *bad_loss, None)
    if names := [name for name, tensor in values.snapshot("end").items() if not tensor.finite()]:
        summary = f"at the end, {names[0]} is not finite"
        return CheckResult.exact(summary, len(names), tensor=names[0], code="nonfinite_weight", kind="update")
    return _all_finite(values)


def _all_finite(values: PassRecords) -> CheckResult:
    """Return the pass with its coverage, which counts the parameters, the buffers and the optimizer's tensors."""
    state_tensors = values.summaries[0].state_tensors
    if state_tensors is None:
        passed = covering_history(CheckResult.exact("the loss, the gradients and the weights are finite"), values)
        return replace(passed, gap="these records say nothing of the buffers or the optimizer; run the case again")
    summary = "the loss, the gradients, the weights, the buffers and the optimizer's state are finite"
    return covering_history(CheckResult.exact(summary), values, further_tensors=state_tensors)


def _nonfinite_state(state: NonfiniteState, rank: int) -> CheckResult:
    what = f"the optimizer's {state.optimizer_key} of" if state.optimizer_key else "the buffer"
    code = "nonfinite_optimizer_state" if state.optimizer_key else "nonfinite_buffer"
    kind: CauseKind = "update" if state.optimizer_key else "forward"
    summary = f"after step {state.step}, {what} {state.name} is not finite on rank {rank}"
    return CheckResult.exact(summary, 1, step=state.step, tensor=state.name, code=code, kind=kind)


def _nonfinite_loss(values: PassRecords, step: int, rank: int, module: str | None) -> CheckResult:
    summary = f"at step {step}, the loss is {values.steps[step - 1][rank].loss} on rank {rank}"
    summary += f"; the first output that is not finite is that of {module}" if module else ""
    return CheckResult.exact(summary, 1, step=step, tensor=module, code="nonfinite_loss", kind="forward")
