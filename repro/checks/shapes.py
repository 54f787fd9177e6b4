"""`local_shapes`, the shapes that each rank sees, and `weight_shapes`, those of the logical tensors."""

from repro.analysis.comparison import Comparison
from repro.case.invariants import Invariant
from repro.protocol.records import Layout, ShardSpec
from repro.results.finding import CheckResult

LAYOUTS: dict[Layout, str] = {
    "whole": "the whole tensor",
    "flat": "a flat slice",
    "rows": "a block of rows",
    "dtensor": "a DTensor's rows",
}


def local_differences(pair: Comparison) -> list[tuple[int, ShardSpec, ShardSpec]]:
    """For each tensor whose local shapes differ: the first such rank, the variant's piece and the reference's."""
    ours, theirs = pair.variant.snapshot("end"), pair.reference.snapshot("end")
    found = []
    for name in (name for name in theirs if name in ours):
        for rank, piece in ours[name].pieces.items():
            other = theirs[name].pieces.get(rank)
            if other and other.local_shape != piece.local_shape:
                found.append((rank, piece, other))
                break
    return found


def local_shapes(pair: Comparison, invariant: Invariant) -> CheckResult:
    differences, total = local_differences(pair), len(pair.reference.snapshot("end"))
    if not differences:
        pair.require_same_shapes()
        return CheckResult("held", f"all {total} tensors have the same shape on each rank", 0, 0, "exact")
    rank, ours, theirs = differences[0]
    summary = (
        f"{len(differences)} of {total} tensors differ; on rank {rank}, {ours.name} is {ours.local_shape}, "
        f"{LAYOUTS[ours.layout]}, and in {pair.reference.name} {theirs.local_shape}, {LAYOUTS[theirs.layout]}"
    )
    return CheckResult("violated", summary, len(differences), 0, "exact")


def weight_shapes(pair: Comparison, invariant: Invariant) -> CheckResult:
    problems, total = pair.shape_problems, len(pair.reference.snapshot("end"))
    if problems:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        return CheckResult("violated", problems[0] + more, len(problems), 0, "exact")
    return CheckResult(
        "held", f"put together from their shards, all {total} tensors have the right shape", 0, 0, "exact"
    )
