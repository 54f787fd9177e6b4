"""The checks besides `completes` and `repeatable`. A new one is a function, a line here, and a `CheckName`."""

from collections.abc import Callable

from repro.analysis.comparison import Comparison
from repro.case.invariants import CheckName, Invariant
from repro.checks.finite import finite
from repro.checks.gradients import gradients
from repro.checks.loss import loss
from repro.checks.memory_growth import memory_growth
from repro.checks.peak_memory import peak_memory
from repro.checks.reload import reload
from repro.checks.replicas import replicas
from repro.checks.shapes import local_shapes, weight_shapes
from repro.checks.step_time import step_time
from repro.checks.weights import weights
from repro.results.finding import CheckResult
from repro.results.reader import PassRecords
from repro.results.variant_records import VariantRecords

SHAPE_CHECKS: dict[CheckName, Callable[[Comparison, Invariant], CheckResult]] = {
    "local_shapes": local_shapes,
    "weight_shapes": weight_shapes,
}

VALUE_CHECKS: dict[CheckName, Callable[[Comparison, Invariant], CheckResult]] = {
    "weights": weights,
    "loss": loss,
    "gradients": gradients,
}
"""These depend on the start, so the control repeats them."""

OWN_CHECKS: dict[CheckName, Callable[[PassRecords], CheckResult]] = {
    "finite": finite,
    "reload": reload,
    "replicas": replicas,
}
"""These need no reference, and judge it too."""

MEASURED_CHECKS: dict[CheckName, Callable[[VariantRecords, VariantRecords, Invariant], CheckResult]] = {
    "peak_memory": peak_memory,
    "memory_growth": memory_growth,
    "step_time": step_time,
}
"""These read a launch of their own, in which no value is probed."""

NEED_THE_REPORTED_SETUP: tuple[CheckName, ...] = ("peak_memory", "step_time")
"""Fewer ranks or a missing executor would violate these, with no bug to blame."""
