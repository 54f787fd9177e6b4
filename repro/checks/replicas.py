"""`replicas`: ranks that hold a copy of the same tensor hold the same values."""

from repro.analysis.timeline import reach, stages
from repro.results.finding import CauseKind, CheckResult
from repro.results.reader import PassRecords

_SUMMING = 1e-12
"""Of a sketch's length. Equal copies that are sharded alike give equal sketches; this allows for no more than that."""


def replicas(trained: PassRecords) -> CheckResult:
    copies = trained.job.ranks // trained.job.sharding.group_size
    for step, stage, rows in stages(trained):
        apart = [row for row in rows if row.entry.spread > (_SUMMING * row.length if row.finite else 0)]
        if apart:
            entry = apart[0].entry
            what = f"gradient of {entry.name}" if stage == "gradients" else entry.name
            when = f"at step {step}" if step else "before step 1"
            summary = (
                f"{when}, rank {entry.odd_rank} has another {what} than rank 0; {len(apart)} of {len(rows)} differ"
            )
            kind: CauseKind = stage if step else "initial_weights"
            return CheckResult("violated", summary, len(apart), 0, "exact", step, entry.name, kind)
    if names := [name for name, tensor in trained.snapshot("end").items() if len(tensor.replicas) > 1]:
        summary = f"at the end, the copies of {names[0]} differ"
        return CheckResult("violated", summary, len(names), 0, "exact", None, names[0], "update")
    if copies == 1:
        return CheckResult("held", "it keeps one copy of each tensor", 0, 0, "exact")
    return CheckResult("held", f"all {copies} copies have equal gradients and weights {reach(trained)}", 0, 0, "exact")
