"""`finite`: no loss, gradient or weight is NaN or infinite, on any rank."""

import math

from repro.analysis.messages import on_ranks
from repro.analysis.timeline import reach, stages
from repro.results.finding import CauseKind, CheckResult
from repro.results.reader import PassRecords


def finite(trained: PassRecords) -> CheckResult:
    losses = [
        (each.step, rank) for step in trained.steps for rank, each in enumerate(step) if not math.isfinite(each.loss)
    ]
    for step, stage, rows in stages(trained):
        broken = [row for row in rows if not row.finite]
        if stage == "forward" and losses and losses[0][0] == step:
            # An output may rightly hold an infinity, as a mask does. It only places a loss that is not finite.
            fresh = [row for row in broken if step == 1 or trained.history.row(1, stage, row.entry.name).finite]
            return _in_loss(trained, *losses[0], fresh[0].entry.name if fresh else None)
        if stage != "forward" and broken:
            name, where = broken[0].entry.name, on_ranks(broken[0], trained.job.ranks)
            what = f"the gradient of {name}" if stage == "gradients" else name
            when = f"at step {step}" if step else "before step 1"
            summary = f"{when}, {what} is not finite{where}; {len(broken)} of {len(rows)} tensors are not"
            return _violated(summary, len(broken), step, name, stage if step else "initial_weights")
    if losses:
        return _in_loss(trained, *losses[0], None)
    if names := [name for name, tensor in trained.snapshot("end").items() if not tensor.finite()]:
        return _violated(f"at the end, {names[0]} is not finite", len(names), None, names[0], "update")
    return CheckResult("held", f"the loss, the gradients and the weights are finite {reach(trained)}", 0, 0, "exact")


def _in_loss(trained: PassRecords, step: int, rank: int, module: str | None) -> CheckResult:
    summary = f"at step {step}, the loss is {trained.steps[step - 1][rank].loss} on rank {rank}"
    summary += f"; the first output that is not finite is that of {module}" if module else ""
    return _violated(summary, 1, step, module, "forward")


def _violated(summary: str, number: int, step: int | None, tensor: str | None, kind: CauseKind) -> CheckResult:
    return CheckResult("violated", summary, number, 0, "exact", step, tensor, kind)
