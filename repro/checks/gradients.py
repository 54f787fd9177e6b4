"""`gradients`: each parameter gets the reference's, at its scale. AdamW would hide a wrong scale from `weights`."""

import math
from dataclasses import replace

import numpy as np

from repro.analysis.comparison import Comparison
from repro.analysis.messages import common_factor, every_gradient, factor_of, of_gradients
from repro.analysis.relative_error import Estimate, decide, figure, from_both, relative_error, worst
from repro.analysis.step_diff import compare_step
from repro.analysis.tolerance import Tolerance, tolerance, within_its_reach
from repro.case.invariants import Invariant
from repro.protocol.records import BUCKETS, ShardSpec, Totals
from repro.results.finding import LIMIT, CheckResult, Inconclusive
from repro.results.tensors import Sketched, Values, norm
from repro.utils.text import count


def gradients(pair: Comparison, invariant: Invariant) -> CheckResult:
    pair.require_same_shapes()
    limits = tolerance(pair, invariant)
    return _every_step(pair) if limits.source == "calibration" else _first_step(pair, limits)


def _every_step(pair: Comparison) -> CheckResult:
    steps, held = pair.steps_compared, []
    for step in range(1, steps + 1):
        for name, row in pair.reference.history.at(step, "gradients").items():
            if not row.finite:
                raise Inconclusive(f"the gradient of {name} is not finite in the reference, {pair.reference.name}")
        compared = compare_step(pair, step, "gradients")
        if first := next((each for each in compared if each.departs), None):
            value = first.error if math.isfinite(first.error) else None
            figures = f" (error {figure(value)}, {LIMIT['calibration']} {first.limit:.2g})" if value else ""
            summary = f"at step {step}, {of_gradients(compared, pair)}{figures}"
            answer = CheckResult("violated", summary, value, first.limit, "calibration", step, first.name)
            return answer if factor_of(compared) else within_its_reach(answer, pair, "gradients")
        held += [each for each in compared if each.theirs.sketch.any()]
    if not held:
        raise Inconclusive(f"the reference, {pair.reference.name}, has no gradients")
    if all(each.limit >= 1 for each in held):
        raise Inconclusive("rounding is so large here that a variant with no gradients would pass too")
    nearest = max(held, key=lambda each: each.error / each.limit)
    over = f"{'the first' if steps < pair.variant.job.training.steps else 'all'} {count(steps, 'step')}"
    bound = f"{figure(nearest.error)} times the gradient at worst ({LIMIT['calibration']} {nearest.limit:.2g})"
    return CheckResult(
        "held", f"{over} agree, to {bound}", nearest.error, nearest.limit, "calibration", None, nearest.name
    )


def _first_step(pair: Comparison, limits: Tolerance) -> CheckResult:
    """Later steps drift apart by more than any one figure could allow for."""
    ours, theirs = pair.variant.snapshot("gradients"), pair.reference.snapshot("gradients")
    errors, broken, compared = {}, [], []
    for name, tensor in pair.reference.snapshot("start").items():
        absent = [np.zeros_like(tensor.replicas[0])]  # Wrappers differ in giving None or zeros.
        wanted = (theirs[name].replicas if name in theirs else absent)[0]
        copies = ours[name].replicas if name in ours else absent
        if name in theirs and not theirs[name].finite(copies=1):
            raise Inconclusive(f"the gradient of {name} is not finite in the reference, {pair.reference.name}")
        if name in ours and not ours[name].finite():
            broken.append(name)
        errors[name] = Estimate.exactly(max(relative_error(copy, wanted, limits.atol, norm(wanted)) for copy in copies))
        if tensor.sketched and name not in broken:
            none = [Sketched(Totals(0, 0.0), np.zeros((1, BUCKETS)))]
            sketched, reference = (side[name].sketched if name in side else none for side in (ours, theirs))
            both = zip(copies, sketched, strict=True)
            errors[name] = worst([_estimate(a - wanted, b, reference[0], tensor.first, limits.atol) for a, b in both])
            copies, wanted = [sketched[0].rows[0]], reference[0].rows[0]
        compared.append((copies[0], wanted, limits.rtol * norm(wanted)))
    if not any(wanted.any() for _, wanted, _ in compared):
        raise Inconclusive(f"the reference, {pair.reference.name}, has no gradients")

    answer = decide(errors, limits, "the gradient", broken, pair.basis)
    if answer.result != "violated":
        return answer
    answer = replace(answer, step=1)
    if not broken and answer.value and (factor := common_factor(compared)):
        figures = f"(error {figure(answer.value)}, {limits} {limits.rtol:g})"
        return replace(answer, summary=f"{every_gradient(factor, pair)} {figures}")
    return within_its_reach(answer, pair, "gradients")


def _estimate(difference: Values, ours: Sketched, theirs: Sketched, piece: ShardSpec, atol: float) -> Estimate:
    all_slack = atol * math.sqrt(math.prod(piece.shape))
    return from_both(difference, atol, piece.stride, ours.distance(theirs), all_slack, theirs.length)
