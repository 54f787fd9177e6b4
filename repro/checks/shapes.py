"""The checks `local_shapes`, of the shards that each rank holds, and `weight_shapes`, of the full tensors."""

from repro.analysis.comparison import Comparison
from repro.analysis.context import CheckContext
from repro.protocol.shards import Layout, ShardSpec
from repro.results.finding import CheckResult

LAYOUT_NAMES: dict[Layout, str] = {
    "whole": "the whole tensor",
    "flat": "a flat slice",
    "rows": "a block of rows",
    "dtensor": "a DTensor's rows",
    "blocks": "a DTensor's columns or strided rows",
}


def local_shapes(context: CheckContext) -> CheckResult:
    """Check that each rank holds each parameter in the shape that the same rank of the reference holds it in."""
    comparison = context.comparison
    differences, total = local_differences(comparison), len(comparison.reference.snapshot("end"))
    if not differences:
        comparison.require_same_shapes()
        return CheckResult.exact(f"all {total} tensors have the same shape on each rank")
    rank, actual, expected = differences[0]
    shards = [f"{shard.local_shape}, {LAYOUT_NAMES[shard.layout]}" for shard in (actual, expected)]
    first = f"on rank {rank}, {actual.name} is {shards[0]}, and in {comparison.reference.name} {shards[1]}"
    return CheckResult.exact(f"{len(differences)} of {total} tensors differ; {first}", len(differences))


def weight_shapes(context: CheckContext) -> CheckResult:
    """Check that the shards of each parameter make up a tensor of the shape that it has in the reference."""
    problems, total = context.comparison.shape_problems, len(context.comparison.reference.snapshot("end"))
    if problems:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        return CheckResult.exact(problems[0] + more, len(problems))
    return CheckResult.exact(f"put together from their shards, all {total} tensors have the right shape")


def local_differences(comparison: Comparison) -> list[tuple[int, ShardSpec, ShardSpec]]:
    """Return the first rank on which each tensor's local shape differs, with its shard on both sides."""
    actual, expected = (side.snapshot("end") for side in comparison.sides)
    differences = []
    for name in (name for name in expected if name in actual):
        for rank, shard in actual[name].pieces.items():
            other = expected[name].pieces.get(rank)
            if other and other.local_shape != shard.local_shape:
                differences.append((rank, shard, other))
                break
    return differences
