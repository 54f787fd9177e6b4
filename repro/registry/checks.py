"""The checks that a case can list under `invariants`.

To add one, write a function `def my_check(context: CheckContext) -> CheckResult` in a new file of `repro/checks/`, and
add a row to `_ROWS` here. docs/checks.md has an example.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

Need = Literal[
    "values", "history", "calibration", "export", "rerun", "checkpoint", "profile", "growth", "gpu_memory", "gpu_time"
]
"""Something that a run must record before a check can be decided.

- `values`: the losses, weights and gradients of real ranks.
- `history`: with `values`, a sketch of every tensor at every step.
- `calibration`: with `values`, the reference's training repeated in a higher precision.
- `export`: with `values`, the trained state exported and loaded into an unwrapped model.
- `rerun`: with `values`, a second launch of the same training.
- `checkpoint`: with `values`, a launch that saves a checkpoint part of the way, and another that goes on from it.
- `profile`: a separate launch that measures memory and time, and reads no values.
- `growth`: with `profile`, further steps after which the live objects and bytes are counted.
- `gpu_memory`, `gpu_time`: with `profile`, figures that only a GPU can give.
"""

CauseKind = Literal[
    "layout", "initial_weights", "data", "forward", "gradients", "update", "export", "memory", "time", "error", "output"
]
"""The part of training in which a violation began."""

WRONG_REFERENCE = "wrong_reference"
"""The code of a finding about the reference itself, when it disagrees with its repetition in a higher precision."""


@dataclass(frozen=True)
class CheckSpec:
    """What one check needs, to which variants it applies, and how a violation of it is explained."""

    name: str
    function: str
    """The import path of the function that decides it, which takes a `CheckContext` and returns a `CheckResult`."""
    needs: tuple[Need, ...] = ()
    """What the run must record for it."""
    options: tuple[str, ...] = ()
    """The keys of an invariant that it takes, besides `check`."""
    codes: tuple[str, ...] = ("violation",)
    """The stable words for its kinds of violation, which a claim can name. A result without a code gets the first."""
    compares: bool = False
    """It always compares a variant with the reference. An invariant with `max_ratio` does too."""
    judges_reference: bool = False
    """It judges each variant on its own, and so the reference too."""
    depends_on_start: bool = False
    """Unequal initial weights would violate it, so the control pass, which starts from equal ones, repeats it."""
    needs_reported_setup: bool = False
    """Fewer ranks or a missing executor would violate it without any bug, so a violation is then inconclusive."""
    limits_peak_memory: bool = False
    """Its `max` and `max_ratio` limit the peak of GPU memory, and so apply to the peaks under `reported` too."""
    if_unlisted: Literal["skip", "judge", "report_violation", "note_violation"] = "skip"
    """What happens to it in a case that does not list it.

    - `judge`: it is judged all the same, before any other check.
    - `report_violation`: it is judged beside any comparison of values, or if it needs a rerun, wherever there was one.
      Only a violation becomes a finding.
    - `note_violation`: it is judged if every listed comparison of values held. A violation becomes a note, and keeps
      the run from clearing a claim.
    """
    explained_by: Literal["summary", "layout", "first_divergence", "memory_breakdown"] = "summary"
    """Which function of `repro/verdict/cause.py` explains a violation. By default the finding's summary is repeated."""
    cause_kind: CauseKind = "error"
    """The kind of the cause when the summary is repeated, unless the check's result names a kind itself."""
    curve: str | None = None
    """The import path of a function that gives the chart its error at each step. Without one, it gets one point."""

    @property
    def applies_to_scripts(self) -> bool:
        """Whether all that it needs can be recorded of a script, which has its own training loop."""
        return self.limits_peak_memory or set(self.needs) <= {"values", "history", "calibration", "rerun"}

    @property
    def compares_values(self) -> bool:
        """Whether it compares what training computed with what the reference computed, within a tolerance."""
        return self.compares and self.depends_on_start


_COMPARED_VALUES: tuple[Need, ...] = ("values", "history", "calibration")
_value_comparison = partial(
    CheckSpec,
    needs=_COMPARED_VALUES,
    options=("rtol", "atol"),
    compares=True,
    depends_on_start=True,
    explained_by="first_divergence",
)
"""Returns the row of a check that compares what training computed, within a tolerance."""

# These four rows have names because the judge also runs them in its own right: the first for every case, and the
# others to find the cause of a difference in values.
COMPLETES = CheckSpec(
    name="completes",
    function="repro.checks.completes:completes",
    codes=("crash", "hang", "device_oom", "would_not_fit"),
    judges_reference=True,
    if_unlisted="judge",
)
LOSS = _value_comparison(
    name="loss",
    function="repro.checks.loss:loss",
    codes=("loss_mismatch", "nonfinite_loss", WRONG_REFERENCE),
    curve="repro.checks.loss:curve",
)
GRADIENTS = _value_comparison(
    name="gradients",
    function="repro.checks.gradients:gradients",
    codes=(
        *("gradient_mismatch", "scaled_by_rank_count", "scaled_by_other_factor", "nonfinite_gradient"),
        *("missing_gradient", "unexpected_gradient", "not_averaged", "broken_tie", "wrong_norm", WRONG_REFERENCE),
    ),
    if_unlisted="note_violation",
    curve="repro.checks.gradients:curve",
)
WEIGHTS = _value_comparison(
    name="weights",
    function="repro.checks.weights:weights",
    codes=("weight_mismatch", "nonfinite_weight", WRONG_REFERENCE),
    if_unlisted="note_violation",
)
OUTPUT = CheckSpec(
    name="output",
    function="repro.checks.output:output",
    codes=("printed",),
    judges_reference=True,
    cause_kind="output",
)
"""The check that a bug's `prints` implies."""

_ROWS = [
    COMPLETES,
    OUTPUT,
    CheckSpec(
        name="local_shapes",
        function="repro.checks.shapes:local_shapes",
        needs=("values",),
        codes=("shape_mismatch",),
        compares=True,
        explained_by="layout",
    ),
    CheckSpec(
        name="weight_shapes",
        function="repro.checks.shapes:weight_shapes",
        needs=("values",),
        codes=("shape_mismatch",),
        explained_by="layout",
    ),
    LOSS,
    GRADIENTS,
    WEIGHTS,
    CheckSpec(
        name="finite",
        function="repro.checks.finite:finite",
        needs=("values", "history"),
        codes=(
            *("nonfinite_loss", "nonfinite_gradient", "nonfinite_weight"),
            *("nonfinite_buffer", "nonfinite_optimizer_state"),
        ),
        judges_reference=True,
    ),
    CheckSpec(
        name="reload",
        function="repro.checks.reload:reload",
        needs=("values", "export"),
        codes=("export_failed", "shape_mismatch", "missing_keys", "unexpected_keys", "load_failed", "wrong_values"),
        judges_reference=True,
    ),
    CheckSpec(
        name="replicas",
        function="repro.checks.replicas:replicas",
        needs=("values", "history"),
        codes=("weight_mismatch", "gradient_mismatch"),
        judges_reference=True,
        if_unlisted="report_violation",
    ),
    CheckSpec(
        name="repeatable",
        function="repro.checks.repeatable:repeatable",
        needs=(*_COMPARED_VALUES, "rerun"),
        codes=("different_values", "different_start", "different_batches"),
        judges_reference=True,
        if_unlisted="report_violation",
    ),
    CheckSpec(
        name="resume",
        function="repro.checks.resume:resume",
        needs=(*_COMPARED_VALUES, "checkpoint"),
        options=("at_step", "ranks", "reuse_state_dict"),
        codes=(
            *("different_values", "lost_weight", "lost_buffer", "lost_optimizer_state", "lost_step_count"),
            *("lost_random_state", "save_failed", "load_failed", "failed_after_loading"),
        ),
        judges_reference=True,
        cause_kind="export",
    ),
    CheckSpec(
        name="peak_memory",
        function="repro.checks.peak_memory:peak_memory",
        needs=("profile", "gpu_memory"),
        options=("max", "max_ratio"),
        codes=("over_max", "over_max_ratio"),
        needs_reported_setup=True,
        limits_peak_memory=True,
        explained_by="memory_breakdown",
    ),
    CheckSpec(
        name="memory_growth",
        function="repro.checks.memory_growth:memory_growth",
        needs=("profile", "growth"),
        options=("max", "max_objects"),
        codes=("device_memory", "host_memory", "python_objects"),
        judges_reference=True,
        cause_kind="memory",
    ),
    CheckSpec(
        name="step_time",
        function="repro.checks.step_time:step_time",
        needs=("profile", "gpu_time"),
        options=("max_ratio",),
        codes=("over_max_ratio",),
        needs_reported_setup=True,
        cause_kind="time",
    ),
]

CHECKS = {check.name: check for check in _ROWS}
"""The checks by name."""
