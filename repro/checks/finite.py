"""The check `finite`: no loss, gradient or weight is NaN or infinite, on any rank."""

import math

from repro.analysis.context import CheckContext
from repro.analysis.step_diff import on_ranks
from repro.registry.checks import CauseKind
from repro.results.finding import CheckResult
from repro.results.reader import PassRecords


def finite(context: CheckContext) -> CheckResult:
    """Report the first loss, gradient or weight that is not finite, in the order in which they were computed."""
    values = context.comparison.variant
    losses = ((record.step, rank, record.loss) for step in values.steps for rank, record in enumerate(step))
    bad_loss = next(((step, rank) for step, rank, loss in losses if not math.isfinite(loss)), None)
    for step, stage, rows in values.timeline():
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
    if bad_loss:
        return _nonfinite_loss(values, *bad_loss, None)
    if names := [name for name, tensor in values.snapshot("end").items() if not tensor.finite()]:
        summary = f"at the end, {names[0]} is not finite"
        return CheckResult.exact(summary, len(names), tensor=names[0], code="nonfinite_weight", kind="update")
    return CheckResult.exact(f"the loss, the gradients and the weights are finite {values.steps_covered}")


def _nonfinite_loss(values: PassRecords, step: int, rank: int, module: str | None) -> CheckResult:
    summary = f"at step {step}, the loss is {values.steps[step - 1][rank].loss} on rank {rank}"
    summary += f"; the first output that is not finite is that of {module}" if module else ""
    return CheckResult.exact(summary, 1, step=step, tensor=module, code="nonfinite_loss", kind="forward")
