"""The checks that a case can list under `invariants`. A new one is a file in `repro/checks/` and a row here."""

from dataclasses import dataclass
from typing import Literal

Need = Literal["values", "history", "calibration", "export", "rerun", "profile", "growth", "gpu_memory", "gpu_time"]
"""Something that a run must record before a check can be decided.

- `values`: the losses, weights and gradients of real ranks.
- `history`: with `values`, a sketch of every tensor at every step.
- `calibration`: with `values`, the reference's training repeated in a higher precision.
- `export`: with `values`, the trained state exported and loaded into an unwrapped model.
- `rerun`: with `values`, a second launch of the same training.
- `profile`: a separate launch that measures memory and time, and reads no values.
- `growth`: with `profile`, further steps after which the live objects and bytes are counted.
- `gpu_memory`, `gpu_time`: with `profile`, figures that only a GPU can give.
"""


@dataclass(frozen=True)
class CheckSpec:
    """What one check needs, and how it is applied."""

    name: str
    function: str
    """The import path of the function that decides it."""
    needs: tuple[Need, ...] = ()
    options: tuple[str, ...] = ()
    """The keys of an invariant that it takes, besides `check`."""
    compares: bool = False
    """It always compares a variant with the reference. An invariant with `max_ratio` does too."""
    judges_reference: bool = False
    """It judges each variant on its own, and so the reference too."""
    depends_on_start: bool = False
    """Its result depends on the initial weights, so the control pass, which starts from equal ones, repeats it."""


_COMPARED_VALUES: tuple[Need, ...] = ("values", "history", "calibration")
_TOLERANCES = ("rtol", "atol")

COMPLETES = CheckSpec("completes", "repro.checks.completes:completes", judges_reference=True)
"""The one check that every run has, whether or not the case lists it."""

_ROWS = [
    COMPLETES,
    CheckSpec("local_shapes", "repro.checks.shapes:local_shapes", ("values",), compares=True),
    CheckSpec("weight_shapes", "repro.checks.shapes:weight_shapes", ("values",)),
    CheckSpec("weights", "repro.checks.weights:weights", _COMPARED_VALUES, _TOLERANCES, True, depends_on_start=True),
    CheckSpec("loss", "repro.checks.loss:loss", _COMPARED_VALUES, _TOLERANCES, True, depends_on_start=True),
    CheckSpec("gradients", "repro.checks.gradients:gradients", _COMPARED_VALUES, _TOLERANCES, True, False, True),
    CheckSpec("finite", "repro.checks.finite:finite", ("values", "history"), judges_reference=True),
    CheckSpec("reload", "repro.checks.reload:reload", ("values", "export"), judges_reference=True),
    CheckSpec("replicas", "repro.checks.replicas:replicas", ("values", "history"), judges_reference=True),
    CheckSpec("repeatable", "repro.checks.repeatable:repeatable", (*_COMPARED_VALUES, "rerun"), judges_reference=True),
    CheckSpec("peak_memory", "repro.checks.peak_memory:peak_memory", ("profile", "gpu_memory"), ("max", "max_ratio")),
    CheckSpec(
        "memory_growth",
        "repro.checks.memory_growth:memory_growth",
        ("profile", "growth"),
        ("max", "max_objects"),
        judges_reference=True,
    ),
    CheckSpec("step_time", "repro.checks.step_time:step_time", ("profile", "gpu_time"), ("max_ratio",)),
]

CHECKS = {check.name: check for check in _ROWS}
