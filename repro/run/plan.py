"""The plan of a run: a case, the options and the machine, turned into launches and a question for the judge."""

from dataclasses import dataclass, replace
from itertools import groupby

from repro.case.load import LoadedCase, find_case, load_case
from repro.case.variant import Variant
from repro.checks.table import OWN_CHECKS
from repro.container.base_image import built_with_torch
from repro.launch.machine import Machine
from repro.launch.site import Site, check_image, load_site
from repro.models.litgpt.model import SizedModel, full_model
from repro.registry.checks import CHECKS
from repro.registry.scales import FULL_SCALE, ONE_GPU_SCALE, SCALES, VIRTUAL_GPU_SCALE, ScaleSpec
from repro.results.run_spec import RunSpec, StackMatch, VariantRef
from repro.run.caveats import claimed_variants, doubts_about_a_pass, other_ranks
from repro.run.gpu import TargetGpu
from repro.run.jobs import JobBuilder, Launch
from repro.run.options import RunOptions
from repro.run.resolved_stack import ResolvedStack
from repro.run.scale import ScaleChooser, node_of
from repro.stack.interpreter import this_image
from repro.stack.spec import check_each_once, check_pin, override, package_name
from repro.utils.errors import BadInput, CannotRun
from repro.utils.text import suggest

_NOT_RUN = "not run, since"


@dataclass
class VariantPlan:
    variant: Variant
    resolved_stack: ResolvedStack
    launches: list[Launch]
    model: SizedModel | None = None
    """A LitGPT model at full size, once the catalogue of its LitGPT is at hand."""
    skip_reason: str | None = None
    """Why it cannot run here."""

    @property
    def lacks_model(self) -> bool:
        return self.model is None and self.variant.source.kind == "litgpt"


@dataclass
class Plan:
    loaded: LoadedCase
    options: RunOptions
    jobs: JobBuilder
    scale_reason: str | None
    """Why the run has this scale; None where the user chose it."""
    variants: list[VariantPlan]
    site: Site
    machine: Machine
    """One of the site's."""

    @property
    def scale(self) -> str:
        return self.jobs.scale.name

    @property
    def scale_spec(self) -> ScaleSpec:
        return self.jobs.scale

    @property
    def runs_on_cpu_only(self) -> bool:
        return all(launch.job.device == "cpu" for planned in self.variants for launch in planned.launches)

    @property
    def cells(self) -> list[list[VariantPlan]]:
        return [list(group) for _, group in groupby(self.variants, key=lambda each: each.variant.cell)]

    @property
    def skip_reason(self) -> str | None:
        """Why no variant can run here, if none can."""
        obstacles = [each.skip_reason for each in self.variants]
        if not all(obstacles):
            return None
        return min(map(str, obstacles), key=lambda each: each.startswith(_NOT_RUN))

    def nodes_of(self, planned: VariantPlan, launch: Launch) -> int:
        spread = self.site.has_nodes and not self.scale_spec.shares_one_gpu and launch.job.processes > 1
        return planned.variant.nodes if spread else 1

    @property
    def most_nodes(self) -> int:
        return max(self.nodes_of(each, launch) for each in self.variants for launch in each.launches)

    @property
    def needs_gpu(self) -> str:
        """What to say of a check that this scale cannot decide, with the command that can."""
        timed = "step_time" in self.jobs.checks
        if not timed and all(planned.variant.source.kind != "script" for planned in self.variants):
            arguments = self.options.arguments(VIRTUAL_GPU_SCALE.name)
            return f"CPU ranks cannot decide this, but a virtual GPU can: repro {arguments}"
        has_peers = any(planned.variant.resolved_flags.ranks > 1 for planned in self.variants)
        arguments = self.options.arguments((FULL_SCALE if timed and has_peers else ONE_GPU_SCALE).name)
        who = "CPU ranks" if self.runs_on_cpu_only else "a virtual GPU"
        return f"{who} cannot decide this; on a GPU machine: repro {arguments}"

    def refresh(self) -> None:
        """Check each variant against all that is known of its software by now."""
        case = self.loaded.case
        checks = [each.check for each in (case.bug.claims if case.bug else case.invariants)]
        undecidable = {name for name, check in CHECKS.items() if not self.scale_spec.can_decide(check)}
        if case.bug and case.bug.claims_out_of_memory and self.runs_on_cpu_only:
            undecidable.add("completes")
        hopeless = checks and set(checks) <= undecidable
        for each in self.variants:
            if each.lacks_model and (catalogue := each.resolved_stack.catalogue):
                each.model = full_model(each.variant, catalogue)
                each.launches = self.jobs.launches(each.variant, each.model)
            try:
                if hopeless:
                    raise CannotRun(self.needs_gpu)
                each.resolved_stack.require_support(each.variant, on_cpu=each.launches[0].job.device == "cpu")
            except CannotRun as error:
                each.skip_reason = each.skip_reason or str(error)
        if {"completes", *OWN_CHECKS} & set(checks) or self.jobs.measures:
            return
        for cell in self.cells:  # One variant alone would have nothing to be compared with.
            blocked = [each.variant.name for each in cell if each.skip_reason]
            if blocked and (len(cell) - len(blocked) < 2 or cell[0].skip_reason):
                for each in cell:
                    each.skip_reason = each.skip_reason or f"{_NOT_RUN} {blocked[0]} cannot run"

    def question(self) -> RunSpec:
        case, gpu = self.loaded.case, self.jobs.gpu
        matches = {each.resolved_stack.match for each in self.variants}
        order: tuple[StackMatch, ...] = ("different", "approximate", "exact")
        match = next(each for each in order if each in matches)
        return RunSpec(
            case=self.loaded.name,
            scale=self.scale,
            stack_match=match,
            units=[_unit(each) for each in self.variants],
            invariants=case.invariants,
            bug=case.bug,
            expected="reproduced" if case.bug and not self.options.fixed else "not_reproduced",
            gpu_memory=gpu.memory_bytes if gpu.is_stated or self.scale_spec.has_virtual_gpu else None,
            reported=[] if self.options.layers else case.reported,
            doubts=self._doubts(match),
            needs_gpu=self.needs_gpu,
            other_ranks=other_ranks(self.loaded),
            other_gpu=gpu.departure,
        )

    def _doubts(self, match: StackMatch) -> list[str]:
        firsts = [[model for each in cell if (model := each.launches[0].model)] for cell in self.cells]
        erased = any(model.lost_differences(cell[0]) for cell in firsts for model in cell)
        doubts = ["shrinking erased a difference between the variants' models"] if erased else []
        return doubts + doubts_about_a_pass(self.jobs, match)


def _unit(planned: VariantPlan) -> VariantRef:
    config, variant = planned.model.full if planned.model else {}, planned.variant
    launches = [each.name for each in planned.launches]
    return VariantRef(variant.cell, variant.name, launches, config.get("n_layer"), bool(config.get("n_expert")))


def make_plan(options: RunOptions, machine: Machine) -> Plan:
    """Uses no network and installs nothing."""
    whole = load_case(options.source or find_case(options.case), options.nodes, options.ranks_per_node)
    loaded = _chosen_cells(whole, options.cells)
    site, pins = _site(options), _asked_pins(options, loaded)
    machine, pinned_torch = node_of(site, machine), _torch_is_under_test(whole, pins)
    if options.claimed_only:
        loaded = replace(loaded, variants=claimed_variants(loaded) or loaded.variants)
    jobs = JobBuilder(loaded, ONE_GPU_SCALE, machine.gpu_bytes, TargetGpu.of(loaded.case, options.gpu), options.layers)
    chooser = ScaleChooser(loaded.case, loaded.variants, jobs.needs_values, machine, site)
    scale, reason = (SCALES[options.scale], None) if options.scale else chooser.default(options.gpu is not None)
    if options.layers and not scale.has_virtual_gpu:
        raise BadInput(f"--layers applies to scale {VIRTUAL_GPU_SCALE.name}, and this run has scale {scale.name}")
    jobs, skip_reason = replace(jobs, scale=scale), chooser.skip_reason(scale)
    uses_cuda = not scale.values_on_cpu or (scale.has_virtual_gpu and jobs.measures)
    gpu_lock = uses_cuda and site.runtime == "venv" and not this_image()  # An image is the same at every scale.
    variants: list[VariantPlan] = []
    for variant in loaded.variants:
        stack = variant.stack.for_gpus() if gpu_lock else variant.stack
        wanted = override(variant.pins, pins)
        known = (
            each.resolved_stack
            for each in variants
            if (each.resolved_stack.stack, each.resolved_stack.pins) == (stack, wanted)
        )
        resolved_stack = next(known, None) or (
            ResolvedStack(stack, wanted, site, {}, False, as_found=True)
            if options.inside
            else ResolvedStack.of(stack, wanted, site, pinned_torch, options.locks)
        )
        resolved_stack.needs_catalogue |= variant.source.kind == "litgpt"
        variants.append(VariantPlan(variant, resolved_stack, jobs.launches(variant, None), skip_reason=skip_reason))
        if options.inside and (variant.own_pins or pins or stack.spec != variants[0].resolved_stack.stack.spec):
            raise BadInput("--inside installs nothing, so it takes no pins, and no variant with a stack of its own")
        if site.runtime == "current" and stack.spec != variants[0].resolved_stack.stack.spec:
            variants[-1].skip_reason = skip_reason or "runtime current cannot give a variant a stack of its own"
    plan = Plan(loaded, options, jobs, reason, variants, site, machine)
    plan.refresh()
    return plan


def _site(options: RunOptions) -> Site:
    site = load_site(options.site)
    if options.image is not None and options.inside is not None:
        raise BadInput("--image and --inside exclude each other")
    if options.image is None and options.inside is None:
        return site
    option, runtime = "--inside" if options.image is None else "--image", site.runtime if options.site else "docker"
    if runtime not in ("docker", "pyxis"):
        raise BadInput(f"{option} needs the runtime docker or pyxis, and {options.site} has {runtime}")
    try:
        if options.image is None:
            images = {"image": None, "base_image": check_image(options.inside or "", "docker")}
        else:
            images = {"image": check_image(options.image, runtime)}
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from None
    return site.model_copy(update={"runtime": runtime, **images})


def _torch_is_under_test(loaded: LoadedCase, pins: list[str]) -> bool:
    """It is pinned or fixed, as is anything built against it; the variants differ in it; or there is no Thunder."""
    named = [*pins, *(loaded.case.bug.fixed_in if loaded.case.bug else [])]
    named += [pin for each in loaded.variants for pin in each.pins]
    stacks = [{package_name(each): each for each in variant.stack.spec.packages} for variant in loaded.variants]
    return (
        any(built_with_torch(package_name(each)) for each in named)
        or len({each.get("torch") for each in stacks}) > 1
        or all("lightning-thunder" not in each for each in stacks)
    )


def _chosen_cells(loaded: LoadedCase, cells: list[str]) -> LoadedCase:
    for cell in cells:
        if cell not in loaded.case.matrix:
            hint = suggest(cell, loaded.case.matrix) if loaded.case.matrix else "the case has no matrix"
            raise BadInput(f"--cell: unknown cell '{cell}'; {hint}")
    return replace(loaded, variants=[each for each in loaded.variants if not cells or each.cell in cells])


def _asked_pins(options: RunOptions, loaded: LoadedCase) -> list[str]:
    """Those of `--fixed` and `--pin`. They replace the case's pins; a variant's own are what it is there to compare."""
    try:
        pins = check_each_once([check_pin(each) for each in options.pins])
    except ValueError as error:
        raise BadInput(f"--pin: {error}") from None
    if options.fixed:
        if not (loaded.case.bug and loaded.case.bug.fixed_in):
            raise loaded.document.error(("bug",), "--fixed needs `fixed_in` under `bug`")
        pins = override(loaded.case.bug.fixed_in, pins)
    for pin in pins:
        owners = [each.name for each in loaded.variants if package_name(pin) in map(package_name, each.own_pins)]
        if owners:
            raise BadInput(f"cannot apply {pin}: variant '{owners[0]}' has its own pin of that package; edit the case")
    return pins
