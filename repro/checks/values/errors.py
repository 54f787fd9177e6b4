"""The relative error of a set of tensors, which `weights` and `gradients` both report."""

import math

import numpy as np

from repro.checks.finding import Answer
from repro.checks.tensors import Values, norm
from repro.checks.values.estimate import Estimate
from repro.checks.values.tolerance import Tolerance


def relative_error(ours: Values, theirs: Values, slack: Values | float, scale: float) -> float:
    """The length of the difference, less `slack` in each element, as a multiple of `scale`."""
    if not np.isfinite(ours).all():
        return math.inf
    distance = norm(np.maximum(np.abs(ours - theirs) - slack, 0))
    return distance / scale if scale else (math.inf if distance else 0.0)


def decide(estimates: dict[str, Estimate], limits: Tolerance, unit: str, broken: list[str], basis: str) -> Answer:
    """A tensor whose error may lie on either side of the limit neither convicts nor passes."""
    doubtful = [name for name, each in estimates.items() if each.least <= limits.rtol < each.most]
    errors = {name: 0.0 if name in doubtful else each.likely for name, each in estimates.items()}
    answer = worst_tensor(errors, limits, unit, broken, basis)
    if answer.result == "violated" or not doubtful:
        return answer
    found = estimates[name := max(doubtful, key=lambda name: estimates[name].most)]
    between = f"between {found.least:.2g} and {found.most:.2g} times {unit} ({limits} {limits.rtol:g})"
    return Answer("inconclusive", f"samples and sketches cannot tell: {name} differs by {between}")


def worst_tensor(errors: dict[str, float], limits: Tolerance, unit: str, broken: list[str], basis: str) -> Answer:
    """`unit` names what the errors are multiples of. `broken` lists the tensors that are not finite."""
    if broken:
        return Answer("violated", f"{len(broken)} of {len(errors)} tensors are not finite, {broken[0]} first")
    over = sum(error > limits.rtol for error in errors.values())
    # A tensor with nothing to measure against makes a poor headline.
    name = max(errors, key=lambda name: (errors[name] > limits.rtol, errors[name] < math.inf, errors[name]))
    error, limit = errors[name], f"({limits} {limits.rtol:g}{basis})"
    if error == math.inf:
        return Answer(
            "violated", f"{over} of {len(errors)} tensors differ, {name} where {unit} is 0", None, limits.rtol
        )
    figure = f"{error:.2g} times {unit}" if error < 10 else f"{error:.0f} times {unit}"
    if over:
        summary = f"{over} of {len(errors)} tensors differ; {name} by {figure} {limit}"
        return Answer("violated", summary, error, limits.rtol)
    return Answer("held", f"all {len(errors)} tensors agree, to {figure} at worst {limit}", error, limits.rtol)
