"""A tensor's relative error: known exactly, or between two figures where only a sample and sketches were recorded.

The relative error of a set of tensors, which `weights` and `gradients` both report.
"""

import math
from dataclasses import dataclass

import numpy as np

from repro.analysis.tolerance import Tolerance
from repro.results.finding import CheckResult
from repro.results.tensors import MARGIN, Values, norm

_SPARED = 4
"""So many of a sample's largest differences may have been drawn by chance, and each would count for thousands."""


@dataclass(frozen=True)
class Estimate:
    least: float
    """Enough to convict on."""
    likely: float
    most: float
    """Enough to acquit on."""

    @classmethod
    def exactly(cls, error: float) -> "Estimate":
        return cls(error, error, error)

    @classmethod
    def of_distances(cls, scale: float, *distances: float) -> "Estimate":
        return cls(*((each / scale if scale else math.inf) if each > 0 else 0.0 for each in distances))


def worst(estimates: list[Estimate]) -> Estimate:
    return Estimate(*(max(getattr(each, name) for each in estimates) for name in ("least", "likely", "most")))


def from_both(
    difference: Values, slack: Values | float, stride: int, distance: float, all_slack: float, scale: float
) -> Estimate:
    """`difference` and `slack` are the sample's. `distance`, by the sketches, and `all_slack` are over all elements."""
    excess, spread = np.sort(np.maximum(np.abs(difference) - slack, 0)), math.sqrt(stride)
    ceiling = max(distance * MARGIN, norm(excess))
    if not all_slack:  # Only a slack, which no sketch can hold, makes the sample needed.
        least = max(norm(excess), distance / MARGIN)
        return Estimate.of_distances(scale, least, max(least, distance), ceiling)
    least = max(norm(excess), min(norm(excess[:-_SPARED]) * spread, ceiling), distance / MARGIN - all_slack)
    # What the sketch sees and the sample does not account for lies elsewhere, and may all be past its slack.
    unseen = math.sqrt(max(0, distance**2 - (MARGIN * norm(difference) * spread) ** 2))
    likely = max(least, min(math.hypot(norm(excess) * spread, unseen), ceiling))
    return Estimate.of_distances(scale, least, likely, likely)


def relative_error(ours: Values, theirs: Values, slack: Values | float, scale: float) -> float:
    """The length of the difference, less `slack` in each element, as a multiple of `scale`."""
    if not np.isfinite(ours).all():
        return math.inf
    distance = norm(np.maximum(np.abs(ours - theirs) - slack, 0))
    return distance / scale if scale else (math.inf if distance else 0.0)


def figure(error: float) -> str:
    return f"{error:.2g}" if error < 10 else f"{error:.0f}"


def decide(estimates: dict[str, Estimate], limits: Tolerance, unit: str, broken: list[str], basis: str) -> CheckResult:
    """A tensor whose error may lie on either side of the limit neither convicts nor passes."""
    doubtful = [name for name, each in estimates.items() if each.least <= limits.of(name) < each.most]
    errors = {name: 0.0 if name in doubtful else each.likely for name, each in estimates.items()}
    answer = worst_tensor(errors, limits, unit, broken, basis)
    if answer.result == "violated" or not doubtful:
        return answer
    found = estimates[name := max(doubtful, key=lambda name: estimates[name].most)]
    between = f"between {found.least:.2g} and {found.most:.2g} times {unit} ({limits} {limits.of(name):.2g})"
    return CheckResult("inconclusive", f"samples and sketches cannot tell: {name} differs by {between}")


def worst_tensor(errors: dict[str, float], limits: Tolerance, unit: str, broken: list[str], basis: str) -> CheckResult:
    """`unit` names what the errors are multiples of. `broken` lists the tensors that are not finite."""
    if broken:
        return CheckResult(
            "violated", f"{len(broken)} of {len(errors)} tensors are not finite, {broken[0]} first", tensor=broken[0]
        )
    over = [name for name, error in errors.items() if error > limits.of(name)]
    # A tensor with nothing to measure against makes a poor headline.
    name = max(over or errors, key=lambda name: (errors[name] < math.inf, errors[name] / (limits.of(name) or 1)))
    error, limit, some = errors[name], limits.of(name), f"{len(over)} of {len(errors)} tensors differ"
    if error == math.inf:
        return CheckResult("violated", f"{some}, {name} where {unit} is 0", None, limit, limits.source, tensor=name)
    size, bound = f"{figure(error)} times {unit}", f"({limits} {limit:.3g}{basis})"
    summary = f"{some}; {name} by {size}" if over else f"all {len(errors)} tensors agree, to {size} at worst"
    return CheckResult("violated" if over else "held", f"{summary} {bound}", error, limit, limits.source, tensor=name)
