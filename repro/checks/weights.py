"""The check `weights`: the final weights are the reference's, measured against how far training moved them."""

from dataclasses import replace
from statistics import median

from repro.analysis.calibration import MULTIPLE, NoiseFloor
from repro.analysis.context import CheckContext
from repro.analysis.tensor_error import judge_errors, nonfinite_tensors, reference_weight_errors, weight_errors
from repro.results.finding import CheckResult, Inconclusive


def weights(context: CheckContext) -> CheckResult:
    """Compare every final weight with the reference's. A pass counts only if an untrained variant would have failed."""
    comparison = context.comparison
    comparison.require_same_shapes()
    comparison.require_same_steps()
    for name, tensor in comparison.reference.snapshot("end").items():
        if not tensor.finite(copies=1):
            raise Inconclusive(f"{name} is not finite in the reference, {comparison.reference.name}")
    tolerance = comparison.tolerance("weights", context.invariant)
    if tolerance.source == "calibration" and comparison.noise_floor:
        tolerance = replace(tolerance, by_tensor=_calibrated_limits(comparison.noise_floor))
    errors = weight_errors(comparison, tolerance)
    if not errors:
        raise Inconclusive("every gradient is only rounding error, so the updates are too")
    if nonfinite := [name for name, tensor in comparison.variant.snapshot("end").items() if not tensor.finite()]:
        return nonfinite_tensors(nonfinite, len(errors), "nonfinite_weight")
    ranges = {name: weight.error for name, weight in errors.items()}
    result = judge_errors(ranges, tolerance, "the update", comparison.sampling_note)
    if result.result == "held" and all(weight.untrained <= tolerance.rtol_of(name) for name, weight in errors.items()):
        raise Inconclusive("the weights moved so little that a variant that never trained would pass too")
    return comparison.unless_limit_is_unproven(replace(result, code="weight_mismatch"), "weights")


def _calibrated_limits(noise_floor: NoiseFloor) -> dict[str, float]:
    """Return each weight's relative limit. It rests on no less than the median weight's error and the floor."""
    errors, steps = reference_weight_errors(noise_floor), noise_floor.reference.job.training.steps
    typical = median([error for error in errors.values() if error] or [0.0])
    floor = max(noise_floor.bounds["weights"].floor, typical, noise_floor.relu_error(steps))
    cap = noise_floor.cap("weights", steps)
    return {name: MULTIPLE * min(cap, max(error, floor)) for name, error in errors.items()}
