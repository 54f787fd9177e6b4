"""`gradients`: those of the first step agree. AdamW would cancel a wrong scale before `weights` saw it."""

import math
from dataclasses import replace

import numpy as np

from repro.case.invariants import Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.sketched import Sketched
from repro.checks.tensors import Values, norm
from repro.checks.values.errors import decide, relative_error
from repro.checks.values.estimate import Estimate, from_both, worst
from repro.checks.values.pair import Pair
from repro.checks.values.tolerance import tolerance, within_its_reach
from repro.contract.records import BUCKETS, Piece, Totals


def gradients(pair: Pair, invariant: Invariant) -> Answer:
    pair.require_same_shapes()
    limits = tolerance(pair, invariant)
    ours, theirs = pair.variant.snapshot("gradients"), pair.reference.snapshot("gradients")
    errors, broken, compared = {}, [], []
    for name, tensor in pair.reference.snapshot("start").items():
        absent = [np.zeros_like(tensor.replicas[0])]  # Wrappers differ in giving None or zeros.
        wanted = (theirs[name].replicas if name in theirs else absent)[0]
        copies = ours[name].replicas if name in ours else absent
        if name in theirs and not theirs[name].finite(copies=1):
            raise Undecided(f"the gradient of {name} is not finite in the reference, {pair.reference.name}")
        if name in ours and not ours[name].finite():
            broken.append(name)
        errors[name] = Estimate.exactly(max(relative_error(copy, wanted, limits.atol, norm(wanted)) for copy in copies))
        if tensor.sketched and name not in broken:
            none = [Sketched(Totals(0, 0.0), np.zeros((1, BUCKETS)))]
            sketched, reference = (side[name].sketched if name in side else none for side in (ours, theirs))
            both = zip(copies, sketched, strict=True)
            errors[name] = worst([_estimate(a - wanted, b, reference[0], tensor.first, limits.atol) for a, b in both])
            copies, wanted = [sketched[0].rows[0]], reference[0].rows[0]
        compared.append((copies[0], wanted))
    if not any(wanted.any() for _, wanted in compared):
        raise Undecided(f"the reference, {pair.reference.name}, has no gradients")

    answer = decide(errors, limits, "the gradient", broken, pair.basis)
    if answer.result == "violated" and not broken and (factor := _common_factor(compared, limits.rtol)):
        return replace(answer, summary=f"every gradient is {factor:.3g} times that of {pair.reference.name}")
    return within_its_reach(answer, pair, limits)


def _estimate(difference: Values, ours: Sketched, theirs: Sketched, piece: Piece, atol: float) -> Estimate:
    all_slack = atol * math.sqrt(math.prod(piece.shape))
    return from_both(difference, atol, piece.stride, ours.distance(theirs), all_slack, theirs.length)


def _common_factor(compared: list[tuple[Values, Values]], rtol: float) -> float | None:
    """The one number by which all gradients are the reference's multiplied, if there is one and it is not 1."""
    factor = float(sum(ours @ theirs for ours, theirs in compared) / sum(theirs @ theirs for _, theirs in compared))
    fits = all(norm(ours - factor * theirs) <= rtol * norm(ours) for ours, theirs in compared)
    return factor if fits and abs(factor - 1) > rtol else None
