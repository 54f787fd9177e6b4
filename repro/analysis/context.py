"""The one argument that every check takes."""

from dataclasses import dataclass, replace

from repro.analysis.comparison import Comparison
from repro.analysis.reference_check import ReferenceCalibration
from repro.case.invariants import Invariant
from repro.results.finding import CheckResult
from repro.results.run_spec import RunSpec
from repro.results.variant_records import VariantRecords
from repro.utils.text import listing


@dataclass(frozen=True)
class CheckContext:
    """All that a check may read to judge one variant against one invariant.

    Records are read when they are first used, and one that is missing or damaged raises `Inconclusive`. A check lets
    that exception through, and raises it itself when it cannot decide. The finding is then inconclusive.
    """

    invariant: Invariant
    """The case's entry for this check, with its options, such as `rtol` or `max`."""
    variant: VariantRecords
    """The launches of the variant to judge. `variant.profile` has its memory and time; `comparison` has its values."""
    reference: VariantRecords
    """The launches of the cell's first variant. When the reference itself is judged, this is `variant`."""
    comparison: Comparison
    """The recorded values of both, in the pass that is judged.

    `comparison.variant` has the variant's `losses`, `steps`, `history` and `snapshot(name)`, and
    `comparison.reference` has the reference's. A check of a single variant reads only the first.
    """
    calibration: ReferenceCalibration
    """The reference's own rounding error in that pass, and whether the reference can be trusted."""
    run: RunSpec
    """The case's bug, and how this run differs from the setup in the report."""

    def unless_setup_differs(self, result: CheckResult, other_gpu: str | None = None) -> CheckResult:
        """Return the result, but make a violation inconclusive if the run did not have the report's setup.

        Thunder without its fusing executors, or a model sharded over fewer ranks, exceeds any limit on memory or time
        without any bug. `other_gpu` says how the GPU differs, for a result that depends on its size.
        """
        involved = [self.variant, self.reference] if self.invariant.max_ratio else [self.variant]
        lacking = [variant for variant in involved if variant.executors_missing]
        reasons = [f"{variant.name} ran without {listing(variant.executors_missing)}" for variant in lacking]
        reasons += filter(None, [self.run.other_ranks, other_gpu])
        if result.result != "violated" or not reasons:
            return result
        return replace(result, result="inconclusive", summary=f"{result.summary}; but {reasons[0]}")

    def with_virtual_gpu_note(self, result: CheckResult) -> CheckResult:
        """Return the result, with a note on what its figures leave out if they come from a virtual GPU."""
        if self.variant.virtual_gpu is None:
            return result
        note = "NCCL's buffers, the CUDA context and cuDNN's workspaces are not counted"
        return replace(result, summary=f"{result.summary} [virtual {self.variant.virtual_gpu.name}: {note}]")
