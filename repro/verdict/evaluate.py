"""Applies the checks to the variants of one cell, as their rows in `repro/registry/checks.py` direct."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import get_args

from repro.analysis.calibration import MULTIPLE
from repro.analysis.comparison import Comparison
from repro.analysis.context import CheckContext
from repro.analysis.memory import memory_rows
from repro.analysis.reference_check import ReferenceCalibration
from repro.analysis.script_loss import with_comparable_losses
from repro.case.invariants import Invariant
from repro.protocol.records import STAND_INS, Snapshot
from repro.registry import load
from repro.registry.checks import CHECKS, CheckSpec
from repro.registry.scales import SCALES
from repro.results.failures import Failure, first_failure
from repro.results.finding import CheckResult, Finding, FindingRole, Inconclusive, attempt
from repro.results.nccl_log import network_of
from repro.results.reader import PassRecords
from repro.results.run_spec import RunSpec
from repro.results.script_records import ScriptRecords
from repro.results.variant_records import VariantRecords
from repro.utils.text import listing


class CellEvaluator:
    """Judges the variants of one cell, of which the first is the reference, and keeps what came of that.

    `results` maps each finding to the check's own result, and `failures` maps a variant's label to its failure.
    `notes` say what really ran, and `caveats` are reasons why the cell might pass although the bug is there.
    """

    def __init__(self, run: RunSpec, variants: list[VariantRecords]) -> None:
        self.run, self.variants, self.reference = run, variants, variants[0]
        self.results: dict[Finding, CheckResult] = {}
        self.failures: dict[str, Failure] = {}
        self.notes: list[str] = []
        self.caveats: list[str] = []
        self._scale = SCALES[run.scale]
        self._value_invariants = [invariant for invariant in run.invariants if invariant.spec.compares_values]
        self._calibrations = {role: ReferenceCalibration(self.reference, role) for role in get_args(FindingRole)}
        self._comparisons: dict[tuple[str, FindingRole], Comparison] = {}
        for variant in variants:
            self._judge_variant(variant)
        self.memory = memory_rows(variants, run)

    def findings_of(self, variant: VariantRecords, role: FindingRole = "main") -> list[Finding]:
        """Return the findings about one pass of a variant."""
        return [finding for finding in self.results if (finding.variant, finding.role) == (variant.name, role)]

    def comparison(self, variant: VariantRecords, role: FindingRole = "main") -> Comparison:
        """Return the comparison of one pass of a variant with the reference's, which all checks share."""
        if (key := (variant.name, role)) not in self._comparisons:
            sides = (self.reference.training(role), variant.training(role))
            self._comparisons[key] = Comparison(*sides, self._calibrations[role].noise_floor, variant.ref.has_experts)
            with suppress(Inconclusive):  # The checks will say what cannot be read.
                self._comparisons[key] = with_comparable_losses(self._comparisons[key])
        return self._comparisons[key]

    def context(self, check: CheckSpec, variant: VariantRecords, role: FindingRole = "main") -> CheckContext:
        """Return the argument with which a check judges one pass of a variant."""
        invariant = self.run.invariant_for(check)
        if variant is self.reference:
            invariant = invariant.model_copy(update={"max_ratio": None})
        comparison = self.comparison(variant, role)
        return CheckContext(invariant, variant, self.reference, comparison, self._calibrations[role], self.run)

    def _judge_variant(self, variant: VariantRecords) -> None:
        always = [check for check in CHECKS.values() if check.if_unlisted == "judge"]
        listed = [invariant.spec for invariant in self.run.invariants if self._applies(invariant, variant)]
        for check in dict.fromkeys([*always, *listed]):
            self._add(check, variant, self._apply(check, variant))
        self._judge_in_float32(variant)
        with suppress(Inconclusive):  # The findings already say what could not be read.
            self._note_what_ran(variant)
        self._report_unlisted_violations(variant)
        with suppress(Inconclusive):
            if variant is self.reference:
                self._judge_calibration()
            else:
                self._note_unlisted_violations(variant, self._judge_control(variant))

    def too_coarse(self, variant: VariantRecords) -> list[CheckSpec]:
        """Return the comparisons that found a difference which only a higher precision can tell from rounding."""
        findings = [finding for finding in self.findings_of(variant) if finding.spec.compares_values]
        return [finding.spec for finding in findings if self.results[finding].is_too_coarse]

    def _judge_in_float32(self, variant: VariantRecords) -> None:
        """Repeat the comparisons that were too coarse, if the run has trained both sides again in float32."""
        if not (variant.float32.folder.exists() and self.reference.float32.folder.exists()):
            return
        for check in self.too_coarse(variant):
            self._add(check, variant, self._apply(check, variant, "float32"), "float32")

    def _applies(self, invariant: Invariant, variant: VariantRecords) -> bool:
        """Return whether an invariant applies to a variant. The reference is judged only where it needs no other."""
        if variant is not self.reference or invariant.spec.judges_reference or invariant.max is not None:
            return True
        return len(self.variants) == 1 and not invariant.compares

    def _apply(self, check: CheckSpec, variant: VariantRecords, role: FindingRole = "main") -> CheckResult:
        """Run one check, and weaken its result where the check's row says that the run could not have decided it."""
        if not self._scale.can_decide(check):
            return CheckResult("inconclusive", self.run.needs_gpu)
        context = self.context(check, variant, role)

        def run_check() -> CheckResult:
            result: CheckResult = load(check.function)(context)
            if check.compares_values and not context.invariant.states_tolerance:
                if result.limit_from == "default" and result.uncovered:
                    result = replace(result, presumed_noise=result.uncovered & context.comparison.noise_only)
                return context.calibration.unless_reference_is_wrong(result)
            return context.unless_setup_differs(result) if check.needs_reported_setup else result

        result = attempt(run_check)
        return context.with_virtual_gpu_note(result) if "profile" in check.needs else result

    def _add(self, check: CheckSpec, variant: VariantRecords, result: CheckResult, role: FindingRole = "main") -> None:
        code = (result.code or check.codes[0]) if result.result == "violated" else None
        details = (result.value, result.limit, result.limit_from, result.step, result.tensor, code, result.raw_error)
        coverage = result.coverage if result.result == "held" else None
        summary = f"{result.summary}. This covers {coverage}" if coverage else result.summary
        finding = Finding(check.name, variant.name, variant.ref.cell, role, result.result, summary, *details, coverage)
        self.results[finding] = result
        if result.failure:
            self.failures[finding.label] = result.failure

    def _unlisted(self, policy: str) -> list[CheckSpec]:
        """Return the checks that the case does not list, and whose `if_unlisted` is the policy."""
        listed = [invariant.spec for invariant in self.run.invariants]
        return [check for check in CHECKS.values() if check.if_unlisted == policy and check not in listed]

    def _report_unlisted_violations(self, variant: VariantRecords) -> None:
        """Report replicas or reruns that disagree although the case does not ask, since comparing then means little."""
        for check in self._unlisted("report_violation"):
            needs_rerun = "rerun" in check.needs
            if variant.rerun.folder.exists() if needs_rerun else self._value_invariants:
                result = self._apply(check, variant)
                if result.result == "violated":
                    self._add(check, variant, result)
                elif result.result == "held" and needs_rerun:
                    self.notes.append(f"{variant.ref.label} was trained again: {result.summary}")

    def _judge_calibration(self) -> None:
        """Note where the limits came from, and report a reference that is itself wrong, if any limit rests on it."""
        if all(invariant.states_tolerance for invariant in self._value_invariants) or len(self.variants) == 1:
            return
        calibration, name = self._calibrations["main"], self.reference.name
        noise_floor = calibration.noise_floor()
        if isinstance(noise_floor, str):
            if self.reference.values.job.calibrate_up_to:
                self.notes.append(f"the limits are the defaults, since {noise_floor}")
            return
        dtype = noise_floor.record.dtype or "a run of it whose initial weights were moved by one rounding step"
        self.notes.append(f"calibrated limits are {MULTIPLE} times the error of {name} against {dtype}")
        if (error := noise_floor.choice_error(1)) > noise_floor.bounds["gradients"].floor:
            choices = "discrete choices that rounding could reverse, as at a ReLU,"
            self.notes.append(f"{choices} raise the limits of step 1 to {MULTIPLE * error:.2g}")
        if mismatch := calibration.mismatch():
            self._add(mismatch.check, self.reference, mismatch.result)

    def _note_what_ran(self, variant: VariantRecords) -> None:
        """Add notes and caveats on what really ran, where that is not what the case asked for."""
        name = variant.name
        without = f" without {listing(variant.executors_missing)}" if variant.executors_missing else ""
        if without and (variant.virtual_gpu or not self._scale.values_on_cpu):
            self._add_caveat_on_bug(f"{name} ran{without}")
        for launch in (launch for launch in variant.planned if len(launch.launch.nodes) > 1):
            networks = [network_of(launch.rank_folders[node.ranks[0]]) for node in launch.launch.nodes]
            self.notes += [f"NCCL used {network} between the nodes" for network in networks if network]
        for path in sorted(variant.values.folder.glob(f"rank-*/{STAND_INS}")):
            self.notes += variant.values.read_lines(str, path)
        if isinstance(training := self.comparison(variant).variant, ScriptRecords) and training.finished:
            seen = training.observed[0]
            self.notes.append("hooks watched the script's modules and optimizers, and read its loss at `backward`")
            if training.loss_factor != 1:
                factor = f"{training.loss_factor:g}"
                self.notes.append(f"{name} divides its loss among its ranks, so their mean is multiplied by {factor}")
            if seen.steps < seen.steps_taken:
                self.notes.append(
                    caveat := f"only the first {seen.steps} of {name}'s {seen.steps_taken} steps were recorded"
                )
                self._add_caveat_on_bug(caveat)
        for launch in (launch for launch in variant.planned if launch.main.finished):
            summary = launch.main.summaries[0]
            self.notes += [f"{name}: {note}" for note in summary.notes]
            if _ranks_drew_equal_batches(launch.main):
                self.notes.append(f"the ranks of {name} drew equal batches, which hides a missing reduction")
                if self._value_invariants:
                    self._add_caveat_on_bug(f"the ranks of {name} drew equal batches")
            if launch.job.uses_thunder:
                missing = f"{without} (not installed)," if without else ""
                self.notes.append(f"{name} ran{missing} on the executors {', '.join(summary.executors_used) or 'none'}")
            if launch.job.compiler.kind != "eager" and not summary.executors_used:
                self.notes.append(f"{name} asked for a compiler, but nothing was compiled")
                self.caveats.append(f"nothing was compiled in {name}")

    def _add_caveat_on_bug(self, caveat: str) -> None:
        """Add a caveat that only matters if the case claims a bug, which a pass would then wrongly clear."""
        if self.run.bug:
            self.caveats.append(caveat)

    def _judge_control(self, variant: VariantRecords) -> FindingRole:
        """Judge the control pass if the initial weights differed, and return the pass to look at for other violations.

        This raises `Inconclusive` if the values of the variant cannot be compared with the reference's.
        """
        main, control = self.comparison(variant), self.comparison(variant, "control")
        checks = [invariant.spec for invariant in self.run.invariants if invariant.spec.depends_on_start]
        if not checks or main.shape_problems:
            raise Inconclusive("there are no values to compare")
        self._require_all_records(main)
        starts_differ = main.unequal_tensors("start") + main.unequal_tensors("buffers")
        if not starts_differ or all(planned.role != "control" for planned in main.variant.job.passes):
            return "main"
        unfinished = [side.parent for side in (control.reference, control.variant) if not side.finished]
        for check in checks:
            if unfinished:
                result = CheckResult("inconclusive", f"{unfinished[0].name}: {first_failure(unfinished[0]).summary}")
            else:
                result = self._apply(check, variant, "control")
            self._add(check, variant, result, "control")
        return "control"

    def _require_all_records(self, comparison: Comparison) -> None:
        """Add a caveat and raise if a record is damaged that no invariant reads. It may hold the bug's only sign."""
        snapshots: tuple[Snapshot, ...] = ("buffers", "gradients", "gradient_rms")
        try:
            for side, snapshot in product((comparison.reference, comparison.variant), snapshots):
                _ = side.snapshot(snapshot), side.history
        except Inconclusive as reason:
            self._add_caveat_on_bug(str(reason))
            raise

    def _note_unlisted_violations(self, variant: VariantRecords, role: FindingRole) -> None:
        """If every listed comparison of values held, mention the first unlisted one that would not have."""
        findings = [finding for finding in self.findings_of(variant, role) if finding.spec.compares_values]
        if not findings or any(finding.result != "held" for finding in findings):
            return
        for check in self._unlisted("note_violation"):
            if (result := self._apply(check, variant, role)).result == "violated":
                caveat = f"{variant.ref.label} would violate `{check.name}`, which the case does not check"
                self.notes.append(f"{caveat}: {result.summary}")
                self._add_caveat_on_bug(caveat)
                return


def _ranks_drew_equal_batches(values: PassRecords) -> bool:
    """Return whether two ranks always got the same batch by accident, as when a workload ignores its generator."""
    job = values.job
    is_users_data = job.model.family.runs_user_code and not job.model.family.trains_itself
    should_differ = is_users_data and job.processes > 1 and job.training.distinct_samples > job.training.accumulation
    return should_differ and all(step[0].samples == step[1].samples != [] for step in values.steps)
