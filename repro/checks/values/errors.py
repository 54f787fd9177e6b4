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


def figure(error: float) -> str:
    return f"{error:.2g}" if error < 10 else f"{error:.0f}"


def decide(estimates: dict[str, Estimate], limits: Tolerance, unit: str, broken: list[str], basis: str) -> Answer:
    """A tensor whose error may lie on either side of the limit neither convicts nor passes."""
    doubtful = [name for name, each in estimates.items() if each.least <= limits.of(name) < each.most]
    errors = {name: 0.0 if name in doubtful else each.likely for name, each in estimates.items()}
    answer = worst_tensor(errors, limits, unit, broken, basis)
    if answer.result == "violated" or not doubtful:
        return answer
    found = estimates[name := max(doubtful, key=lambda name: estimates[name].most)]
    between = f"between {found.least:.2g} and {found.most:.2g} times {unit} ({limits} {limits.of(name):.2g})"
    return Answer("inconclusive", f"samples and sketches cannot tell: {name} differs by {between}")


def worst_tensor(errors: dict[str, float], limits: Tolerance, unit: str, broken: list[str], basis: str) -> Answer:
    """`unit` names what the errors are multiples of. `broken` lists the tensors that are not finite."""
    if broken:
        return Answer(
            "violated", f"{len(broken)} of {len(errors)} tensors are not finite, {broken[0]} first", tensor=broken[0]
        )
    over = [name for name, error in errors.items() if error > limits.of(name)]
    # A tensor with nothing to measure against makes a poor headline.
    name = max(over or errors, key=lambda name: (errors[name] < math.inf, errors[name] / (limits.of(name) or 1)))
    error, limit, some = errors[name], limits.of(name), f"{len(over)} of {len(errors)} tensors differ"
    if error == math.inf:
        return Answer("violated", f"{some}, {name} where {unit} is 0", None, limit, limits.source, tensor=name)
    size, bound = f"{figure(error)} times {unit}", f"({limits} {limit:.3g}{basis})"
    summary = f"{some}; {name} by {size}" if over else f"all {len(errors)} tensors agree, to {size} at worst"
    return Answer("violated" if over else "held", f"{summary} {bound}", error, limit, limits.source, tensor=name)
