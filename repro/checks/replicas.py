"""The check `replicas`: ranks that hold a copy of the same tensor hold the same values."""

from repro.analysis.context import CheckContext
from repro.analysis.coverage import covering_history
from repro.registry.checks import CauseKind
from repro.results.finding import CheckResult, Inconclusive

_RTOL = 1e-12
"""Equal replicas that are sharded alike give equal sketches. This allows only for the rounding of the sums."""


def replicas(context: CheckContext) -> CheckResult:
    """Report the first gradient or weight whose replicas differ, in the order in which they were computed."""
    values = context.comparison.variant
    if values.job.observes_script and any(row.entry.spread for row in values.history.at(0, "update").values()):
        raise Inconclusive(
            "its ranks start from different weights, which the script may have split between them itself"
        )
    for step, stage, rows in values.timeline():
        if unequal := [row.entry for row in rows if row.entry.spread > (_RTOL * row.norm if row.finite else 0)]:
            name, rank = unequal[0].name, unequal[0].odd_rank
            what = f"gradient of {name}" if stage == "gradients" else name
            when = f"at step {step}" if step else "before step 1"
            summary = f"{when}, rank {rank} holds a different {what} than rank 0; {len(unequal)} of {len(rows)} differ"
            code = "gradient_mismatch" if stage == "gradients" else "weight_mismatch"
            kind: CauseKind = stage if step else "initial_weights"
            return CheckResult.exact(summary, len(unequal), step=step, tensor=name, code=code, kind=kind)
    if names := [name for name, tensor in values.snapshot("end").items() if len(tensor.replicas) > 1]:
        summary = f"at the end, the copies of {names[0]} differ"
        return CheckResult.exact(summary, len(names), tensor=names[0], code="weight_mismatch", kind="update")
    copies = max((tensor.copies for tensor in values.snapshot("end").values()), default=1)
    if copies == 1:
        return CheckResult.exact("it keeps one copy of each tensor")
    return covering_history(CheckResult.exact(f"all {copies} copies have equal gradients and weights"), values)
