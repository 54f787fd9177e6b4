"""Works out how the scalars that a script's ranks pass to `backward` make up its loss."""

import math
from dataclasses import replace

from repro.analysis.comparison import Comparison
from repro.analysis.step_diff import compare_step, first_over_limit
from repro.results.script_records import ScriptRecords


def with_comparable_losses(comparison: Comparison) -> Comparison:
    """Return the comparison with the variant's loss on the scale of the reference's.

    The loss is the mean over the ranks, as their gradients are averaged. A script may instead divide by a global count
    and sum its gradients. That shows as first gradients that agree, with losses apart by a ratio of the rank counts.
    """
    variant, reference = comparison.sides
    if not isinstance(variant, ScriptRecords) or not variant.losses[0]:
        return comparison
    ratio, ranks = reference.losses[0] / variant.losses[0], (variant.job.ranks, reference.job.ranks)
    over, under = ([count for count in range(1, total + 1) if total % count == 0] for total in ranks)
    factors = (top / bottom for top in over for bottom in under if top != bottom)
    factor = next((factor for factor in factors if math.isclose(factor, ratio, rel_tol=0.02)), None)
    if factor is None or first_over_limit(compare_step(comparison, 1, "gradients")):
        return comparison
    return replace(comparison, variant=ScriptRecords(variant.parent, factor))
