"""The checks besides `completes` and `repeatable`. A new one is a function, a line here, and a `CheckName`."""

from collections.abc import Callable

from repro.case.invariants import CheckName, Invariant
from repro.checks.evidence import Trained
from repro.checks.finding import Answer
from repro.checks.measured.growth import memory_growth
from repro.checks.measured.peak_memory import peak_memory
from repro.checks.measured.step_time import step_time
from repro.checks.own.finite import finite
from repro.checks.own.reload import reload
from repro.checks.own.replicas import replicas
from repro.checks.subject import Subject
from repro.checks.values.gradients import gradients
from repro.checks.values.loss import loss
from repro.checks.values.pair import Pair
from repro.checks.values.shapes import local_shapes, weight_shapes
from repro.checks.values.weights import weights

SHAPE_CHECKS: dict[CheckName, Callable[[Pair, Invariant], Answer]] = {
    "local_shapes": local_shapes,
    "weight_shapes": weight_shapes,
}

VALUE_CHECKS: dict[CheckName, Callable[[Pair, Invariant], Answer]] = {
    "weights": weights,
    "loss": loss,
    "gradients": gradients,
}
"""These depend on the start, so the control repeats them."""

OWN_CHECKS: dict[CheckName, Callable[[Trained], Answer]] = {
    "finite": finite,
    "reload": reload,
    "replicas": replicas,
}
"""These need no reference, and judge it too."""

MEASURED_CHECKS: dict[CheckName, Callable[[Subject, Subject, Invariant], Answer]] = {
    "peak_memory": peak_memory,
    "memory_growth": memory_growth,
    "step_time": step_time,
}
"""These read a launch of their own, in which no value is probed."""

NEED_THE_REPORTED_SETUP: tuple[CheckName, ...] = ("peak_memory", "step_time")
"""Fewer ranks or a missing executor would violate these, with no bug to blame."""
