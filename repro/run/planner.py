"""Makes the first plan of a run from the case, the command line and the machine."""

from dataclasses import replace

from repro.case.load import LoadedCase, find_case, load_case
from repro.container.stages import built_with_torch
from repro.launch.machine import Machine
from repro.launch.sandbox import missing_sandbox
from repro.launch.site import Site, check_image, load_site
from repro.registry.launchers import DOCKER_RUNTIME, RUNTIMES
from repro.registry.scales import FULL_SCALE, ONE_GPU_SCALE, SCALES, VIRTUAL_GPU_SCALE
from repro.run.jobs import JobBuilder
from repro.run.options import RunOptions
from repro.run.plan import Plan, VariantPlan, claimed_variants
from repro.run.resolved_stack import ResolvedStack
from repro.run.scale import ScaleChooser, TargetGpu, node_of
from repro.stack.interpreter import this_image
from repro.stack.spec import check_no_repeats, check_pin, override, package_name
from repro.utils.errors import BadInput
from repro.utils.text import suggest


def make_plan(options: RunOptions, machine: Machine) -> Plan:
    """Load the case, choose its scale and build its jobs. This installs nothing, and asks no package index."""
    whole_case = load_case(options.source or find_case(options.case), options.nodes, options.ranks_per_node)
    loaded = _with_only_cells(whole_case, options.cells)
    site, pins = _site(options), _requested_pins(options, loaded)
    node = node_of(site, machine)
    if options.claimed_only:
        loaded = replace(loaded, variants=claimed_variants(loaded) or loaded.variants)
    # Whether real ranks are needed is asked at the scale where a stand-in for rank 0 could do the rest.
    jobs = JobBuilder(loaded, ONE_GPU_SCALE, node.gpu_bytes, TargetGpu.of(loaded.case, options.gpu), options.layers)
    if options.rehearse:
        if options.scale not in (None, FULL_SCALE.name):
            raise BadInput(f"--rehearse tries scale {FULL_SCALE.name}, so it cannot go with --scale {options.scale}")
        options = replace(options, scale=FULL_SCALE.name)
    chooser = ScaleChooser(loaded, jobs.needs_values, node, site, options.rehearse)
    scale, reason = (SCALES[options.scale], None) if options.scale else chooser.default(options.gpu is not None)
    if options.layers and not scale.has_virtual_gpu:
        raise BadInput(f"--layers applies to scale {VIRTUAL_GPU_SCALE.name}, and this run has scale {scale.name}")
    jobs = replace(jobs, scale=scale, rehearses=options.rehearse)
    variants = _variant_plans(jobs, options, site, pins, not options.inside and _torch_is_under_test(whole_case, pins))
    plan = Plan(loaded, options, jobs, reason, variants, site, node)
    if skip_reason := chooser.skip_reason(scale):
        plan = plan.skipping(skip_reason)
    if loaded.case.sandbox and (skip_reason := _why_no_sandbox(plan)):
        plan = plan.skipping(f"{skip_reason}; if you trust the case's code, remove its key `sandbox`")
    return _with_one_stack_where_needed(plan, pins).rechecked()


def _why_no_sandbox(plan: Plan) -> str | None:
    """Return why the ranks cannot run in a sandbox. A container on this machine with no network is one."""
    site = plan.site
    if site.launcher_spec.is_remote or (site.in_containers and plan.most_nodes > 1):
        return "ranks on other machines, or on several nodes, have a network and so no sandbox"
    if site.in_containers or this_image():
        return None
    if site.has_nodes or not plan.scale_spec.values_on_cpu:
        return "the sandbox has no GPU and only one node; use `runtime: docker`"
    return missing_sandbox()


def _variant_plans(
    jobs: JobBuilder, options: RunOptions, site: Site, pins: list[str], pinned_torch: bool
) -> list[VariantPlan]:
    """Return a plan for each variant. Variants with the same stack and pins share one ResolvedStack."""
    uses_cuda = not jobs.scale.values_on_cpu or (jobs.scale.has_virtual_gpu and jobs.measures)
    uses_gpu_lock = uses_cuda and site.runtime_spec.installs_venv and not this_image()  # An image serves all scales.
    plans: list[VariantPlan] = []
    for variant in jobs.loaded.variants:
        stack = variant.stack.for_gpus() if uses_gpu_lock else variant.stack
        wanted = ResolvedStack(stack, override(variant.pins, pins), site, pinned_torch, bool(options.inside))
        earlier = (planned.resolved_stack for planned in plans if planned.resolved_stack.is_same(wanted))
        resolved = next(earlier, None) or wanted.known_offline(options.locks)
        plans.append(VariantPlan(variant, resolved, jobs.launches(variant, None)))
    return plans


def _with_one_stack_where_needed(plan: Plan, pins: list[str]) -> Plan:
    """Refuse or skip variants with stacks of their own, where the run has only one set of packages to offer."""

    def has_own_stack(planned: VariantPlan) -> bool:
        return planned.resolved_stack.stack.spec != plan.variants[0].resolved_stack.stack.spec

    if plan.options.inside and (
        pins or any(planned.variant.own_pins or has_own_stack(planned) for planned in plan.variants)
    ):
        raise BadInput("--inside installs nothing, so it takes no pins, and no variant with a stack of its own")
    if plan.site.runtime_spec.is_current_interpreter:
        return plan.skipping("runtime current cannot give a variant a stack of its own", has_own_stack)
    return plan


def _site(options: RunOptions) -> Site:
    """Return the site, with `--image` or `--inside` applied. Without a site file, these two select Docker."""
    site = load_site(options.site)
    if options.image is not None and options.inside is not None:
        raise BadInput("--image and --inside exclude each other")
    if options.image is None and options.inside is None:
        return site
    option = "--inside" if options.image is None else "--image"
    runtime = site.runtime if options.site else DOCKER_RUNTIME.name
    if not RUNTIMES[runtime].in_containers:
        raise BadInput(f"{option} needs the runtime docker or pyxis, and {options.site} has {runtime}")
    try:
        if options.image is None:
            images = {"image": None, "base_image": check_image(options.inside or "", DOCKER_RUNTIME.name)}
        else:
            images = {"image": check_image(options.image, runtime)}
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from None
    return site.model_copy(update={"runtime": runtime, **images})


def _torch_is_under_test(loaded: LoadedCase, pins: list[str]) -> bool:
    """Return whether the exact torch matters, so that a base image's own torch must not replace it.

    It matters if torch, or a package that is built against it, is pinned or named in `fixed_in`. It also matters if
    the variants' stacks differ in torch, or if they have no Thunder.
    """
    all_pins = [*pins, *(loaded.case.bug.fixed_in if loaded.case.bug else [])]
    all_pins += [pin for variant in loaded.variants for pin in variant.pins]
    stacks = [{package_name(pin): pin for pin in variant.stack.spec.packages} for variant in loaded.variants]
    return (
        any(built_with_torch(package_name(pin)) for pin in all_pins)
        or len({packages.get("torch") for packages in stacks}) > 1
        or all("lightning-thunder" not in packages for packages in stacks)
    )


def _with_only_cells(loaded: LoadedCase, cells: list[str]) -> LoadedCase:
    """Return the case with only the variants of the cells that `--cell` names, or whole if it names none."""
    for cell in cells:
        if cell not in loaded.case.matrix:
            hint = suggest(cell, loaded.case.matrix) if loaded.case.matrix else "the case has no matrix"
            raise BadInput(f"--cell: unknown cell '{cell}'; {hint}")
    return replace(loaded, variants=[variant for variant in loaded.variants if not cells or variant.cell in cells])


def _requested_pins(options: RunOptions, loaded: LoadedCase) -> list[str]:
    """Return the pins of `--fixed` and `--pin`.

    They replace the case's pins. They may not replace a variant's own, since those are what the case compares.
    """
    try:
        pins = check_no_repeats([check_pin(pin) for pin in options.pins])
    except ValueError as error:
        raise BadInput(f"--pin: {error}") from None
    if options.fixed:
        if not (loaded.case.bug and loaded.case.bug.fixed_in):
            raise loaded.document.error(("bug",), "--fixed needs `fixed_in` under `bug`")
        pins = override(loaded.case.bug.fixed_in, pins)
    for pin in pins:
        owners = [
            variant.name for variant in loaded.variants if package_name(pin) in map(package_name, variant.own_pins)
        ]
        if owners:
            raise BadInput(f"cannot apply {pin}: variant '{owners[0]}' has its own pin of that package; edit the case")
    return pins
