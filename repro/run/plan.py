"""The plan of a run: each variant's stack and launches, and the reason why any of them cannot run.

A plan never changes. `repro.run.planner` makes the first one, and each later stage returns a new one that knows more.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from repro.case.invariants import Bug
from repro.case.load import LoadedCase
from repro.case.variant import Variant
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.models.base import SizedModel, sizing_of
from repro.registry.checks import COMPLETES, CheckSpec
from repro.registry.scales import FULL_SCALE, ONE_GPU_SCALE, VIRTUAL_GPU_SCALE, ScaleSpec
from repro.results.run_spec import RunSpec, StackMatch, VariantRef
from repro.run.jobs import JobBuilder, Launch
from repro.run.options import RunOptions
from repro.run.resolved_stack import ResolvedStack
from repro.utils.text import count

_WORST_MATCH_FIRST: tuple[StackMatch, ...] = ("different", "approximate", "exact")


@dataclass(frozen=True)
class VariantPlan:
    """How one variant of one cell will run."""

    variant: Variant
    resolved_stack: ResolvedStack
    launches: list[Launch]
    model: SizedModel | None = None
    """Its model at full size. None if its family has no sizes, or if they are not known yet."""
    skip_reason: str | None = None
    """Why it cannot run here, or None if it can."""
    is_skipped_for_another: bool = False
    """It could run, but it is skipped because the variant that it would be compared with cannot."""


@dataclass(frozen=True)
class Plan:
    """Everything that is decided about a run before its ranks start."""

    loaded: LoadedCase
    options: RunOptions
    jobs: JobBuilder
    scale_reason: str | None
    """Why the run has this scale, or None if the user chose it."""
    variants: list[VariantPlan]
    site: Site
    machine: Machine
    """One node of the site."""

    @property
    def scale(self) -> str:
        """The name of the run's scale."""
        return self.jobs.scale.name

    @property
    def scale_spec(self) -> ScaleSpec:
        """The row of the run's scale."""
        return self.jobs.scale

    @property
    def launches(self) -> list[tuple[VariantPlan, Launch]]:
        """Every planned launch, with its variant."""
        return [(planned, launch) for planned in self.variants for launch in planned.launches]

    @property
    def runs_on_cpu_only(self) -> bool:
        """Whether no launch uses a GPU, real or virtual."""
        return all(launch.job.device == "cpu" for _, launch in self.launches)

    @property
    def cells(self) -> list[list[VariantPlan]]:
        """The variants of each cell, the reference first."""
        return [list(cell) for _, cell in groupby(self.variants, key=lambda planned: planned.variant.cell)]

    @property
    def skip_reason(self) -> str | None:
        """Why no variant can run here, or None if any can."""
        if not all(planned.skip_reason for planned in self.variants):
            return None
        return min(self.variants, key=lambda planned: planned.is_skipped_for_another).skip_reason

    @property
    def most_nodes(self) -> int:
        """The number of nodes that the largest launch takes."""
        return max(self.nodes_of(planned, launch) for planned, launch in self.launches)

    def nodes_of(self, planned: VariantPlan, launch: Launch) -> int:
        """Return the number of nodes that a launch is spread over."""
        is_spread = self.site.has_nodes and not self.scale_spec.shares_one_gpu and launch.job.processes > 1
        return planned.variant.nodes if is_spread else 1

    def with_stack(self, stack: ResolvedStack) -> "Plan":
        """Return the plan with `stack` in place of the earlier state of the same stack."""
        variants = [
            replace(planned, resolved_stack=stack) if planned.resolved_stack.is_same(stack) else planned
            for planned in self.variants
        ]
        return replace(self, variants=variants)

    def skipping(self, reason: str, applies: Callable[[VariantPlan], bool] = lambda _: True) -> "Plan":
        """Return the plan with a skip reason for the variants that it applies to. An earlier reason is kept."""
        variants = [
            replace(planned, skip_reason=planned.skip_reason or reason) if applies(planned) else planned
            for planned in self.variants
        ]
        return replace(self, variants=variants)

    def rechecked(self) -> "Plan":
        """Return the plan with the model sizes and skip reasons that follow from what is known of its stacks by now."""
        plan = replace(self, variants=[self._rechecked(planned) for planned in self.variants])
        if self.jobs.measures or any(check.judges_reference for check in self._decisive_checks):
            return plan
        return replace(plan, variants=[planned for cell in plan.cells for planned in _without_lone_variants(cell)])

    def _rechecked(self, planned: VariantPlan) -> VariantPlan:
        variant, stack, sizing = planned.variant, planned.resolved_stack, sizing_of(planned.variant)
        if sizing and planned.model is None and (model := sizing.load(variant, stack.versions)):
            planned = replace(planned, model=model, launches=self.jobs.launches(variant, model))
        if self._decisive_checks and not any(map(self._can_decide, self._decisive_checks)):
            reason: str | None = self._needs_gpu
        else:
            reason = stack.why_unsupported(variant, on_cpu=planned.launches[0].job.device == "cpu")
        return replace(planned, skip_reason=planned.skip_reason or reason)

    @property
    def _decisive_checks(self) -> list[CheckSpec]:
        """The checks that the status rests on: those that the report claims, or all if the case has no bug."""
        bug = self.loaded.case.bug
        return [claim.spec for claim in bug.claims] if bug and bug.claims else self.jobs.checks

    def _can_decide(self, check: CheckSpec) -> bool:
        bug = self.loaded.case.bug
        if check is COMPLETES and bug and bug.claims_out_of_memory:
            return not self.runs_on_cpu_only
        return self.scale_spec.can_decide(check)

    @property
    def _needs_gpu(self) -> str:
        """The message for a check that this scale cannot decide, with a command that can decide it."""
        is_timed = not all(map(VIRTUAL_GPU_SCALE.can_decide, self.jobs.checks))
        if not is_timed:
            arguments = self.options.arguments(VIRTUAL_GPU_SCALE.name)
            return f"CPU ranks cannot decide this, but a virtual GPU can: repro {arguments}"
        is_distributed = any(variant.ranks > 1 for variant in self.loaded.variants)
        arguments = self.options.arguments((FULL_SCALE if is_timed and is_distributed else ONE_GPU_SCALE).name)
        stand_in = "CPU ranks" if self.runs_on_cpu_only else "a virtual GPU"
        return f"{stand_in} cannot decide this; on a GPU machine: repro {arguments}"

    def run_spec(self) -> RunSpec:
        """Return everything that the judge needs besides the records."""
        case, gpu = self.loaded.case, self.jobs.gpu
        match = min((planned.resolved_stack.match for planned in self.variants), key=_WORST_MATCH_FIRST.index)
        return RunSpec(
            case=self.loaded.name,
            scale=self.scale,
            stack_match=match,
            units=[_variant_ref(planned) for planned in self.variants],
            invariants=case.invariants,
            bug=case.bug,
            expected="reproduced" if case.bug and not self.options.fixed else "not_reproduced",
            gpu_memory=gpu.memory_bytes if gpu.is_stated or self.scale_spec.has_virtual_gpu else None,
            reported=[] if self.options.layers else case.reported,
            doubts=self._caveats(match),
            needs_gpu=self._needs_gpu,
            other_ranks=self._rank_mismatch,
            other_gpu=gpu.mismatch,
            is_rehearsal=self.jobs.rehearses,
        )

    def _caveats(self, match: StackMatch) -> list[str]:
        """Return the reasons why this run might pass although the bug is there. With any, a pass is inconclusive."""
        case, gpu, caveats = self.loaded.case, self.jobs.gpu, []
        models = [[model for planned in cell if (model := planned.launches[0].model)] for cell in self.cells]
        if any(model.lost_differences(cell[0]) for cell in models for model in cell):
            caveats.append("shrinking erased a difference between the variants' models")
        if case.bug is None:
            return caveats
        if not _is_known_to_show(case.bug, self.scale_spec, self.loaded.has_script):
            caveats.append(f"scale {self.scale} is not known to show the bug")
        if match == "different":
            caveats.append("these are not the case's versions")
        if self._rank_mismatch:
            caveats.append(self._rank_mismatch)
        if len(self.cells) < len(case.matrix) and any(claim.cell is None for claim in case.bug.claims):
            caveats.append("not every cell was run")
        if case.bug.claims_out_of_memory and not gpu.is_stated:
            caveats.append("the case does not state the reporter's gpu_memory")
        if case.bug.claims_out_of_memory and gpu.mismatch:
            caveats.append(gpu.mismatch)
        return caveats

    @property
    def _rank_mismatch(self) -> str | None:
        """How the run's world size differs from the report's, if it does."""
        loaded = self.loaded
        if loaded.case.bug is None or loaded.ranks == loaded.stated_ranks:
            return None
        return f"the report has {count(loaded.stated_ranks, 'rank')} and this run {loaded.ranks}"


def _without_lone_variants(cell: list[VariantPlan]) -> list[VariantPlan]:
    """Skip a whole cell if its reference is skipped, or if only one variant is left, since nothing can be compared."""
    skipped = [planned.variant.name for planned in cell if planned.skip_reason]
    if not skipped or (len(cell) - len(skipped) >= 2 and not cell[0].skip_reason):
        return cell
    reason = f"not run, since {skipped[0]} cannot run"
    return [
        planned if planned.skip_reason else replace(planned, skip_reason=reason, is_skipped_for_another=True)
        for planned in cell
    ]


def _variant_ref(planned: VariantPlan) -> VariantRef:
    variant, model, launches = planned.variant, planned.model, [launch.name for launch in planned.launches]
    layers, has_experts = (model.depth, model.has_experts) if model else (None, False)
    return VariantRef(variant.cell, variant.name, launches, layers, has_experts)


def _is_known_to_show(bug: Bug, scale: ScaleSpec, has_script: bool) -> bool:
    """Return whether the case says that this scale shows its bug, or the scale is the reporter's own."""
    known_scales = bug.only_at or bug.shows_at
    if scale.name in known_scales or (scale.is_as_reported and not bug.only_at):
        return True
    is_measured = bug.claims_out_of_memory or any("profile" in claim.spec.needs for claim in bug.claims)
    # A script may do other things on a GPU than on the CPU.
    return scale.values_as_at in known_scales and not (is_measured or has_script)


def claimed_variants(loaded: LoadedCase) -> list[Variant]:
    """Return the variants that could meet a claim, with their references. A case with no bug needs all its variants."""
    bug = loaded.case.bug
    if bug is None or not bug.claims:
        return loaded.variants

    def is_claimed(variant: Variant) -> bool:
        is_reference = variant is loaded.cell_of(variant)[0]
        claims = (claim for claim in bug.claims if claim.cell in (None, variant.cell))
        return any(is_reference or claim.variant in (None, variant.name) for claim in claims)

    return list(filter(is_claimed, loaded.variants))
