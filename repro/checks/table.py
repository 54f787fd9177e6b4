"""The checks besides `completes`. A new one is a function, a line here, and its name in `CheckName`."""

from collections.abc import Callable
from dataclasses import dataclass

from repro.case.invariants import CheckName, Invariant
from repro.checks.finding import Answer, Undecided
from repro.checks.gradients import gradients
from repro.checks.loss import loss
from repro.checks.memory import NEEDS_GPUS, peak_memory
from repro.checks.pair import Pair
from repro.checks.shapes import local_shapes, weight_shapes
from repro.checks.weights import weights


@dataclass(frozen=True)
class Check:
    judge: Callable[[Pair, Invariant], Answer]
    values: bool = False
    """It compares trained values, so it depends on the start and the control repeats it."""
    not_on_cpu: str | None = None
    """Why scale cpu cannot decide it."""


CHECKS: dict[CheckName, Check] = {
    "local_shapes": Check(local_shapes),
    "weight_shapes": Check(weight_shapes),
    "weights": Check(weights, values=True),
    "loss": Check(loss, values=True),
    "gradients": Check(gradients, values=True),
    "peak_memory": Check(peak_memory, not_on_cpu=NEEDS_GPUS),
}


def answer(pair: Pair, invariant: Invariant) -> Answer:
    try:
        return CHECKS[invariant.check].judge(pair, invariant)
    except Undecided as reason:
        return Answer("inconclusive", str(reason))
