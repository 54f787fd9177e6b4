"""The plan of a run: a case, the options and the machine, turned into launches and a question for the judge."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import get_args

from repro.base.errors import BadInput, CannotRun
from repro.base.text import count, listing, suggest
from repro.case.invariants import Scale
from repro.case.load import LoadedCase, find_case, load_case
from repro.case.model import SizedModel, full_model
from repro.case.variant import Variant
from repro.checks.question import Question, StackMatch, Unit
from repro.checks.table import NEED_A_GPU, OWN_CHECKS
from repro.launch.machine import Machine
from repro.launch.site import Site, check_image, load_site
from repro.run.jobs import Jobs, Launch
from repro.run.options import Options
from repro.run.scale import largest_scale, node_of, unavailable
from repro.run.software import Software
from repro.stack.image.base import built_with_torch
from repro.stack.installed import this_image
from repro.stack.spec import check_each_once, check_pin, override, package_name

_NOT_RUN = "not run, since"


@dataclass
class Planned:
    variant: Variant
    software: Software
    launches: list[Launch]
    model: SizedModel | None = None
    """A LitGPT model at full size, once the catalogue of its LitGPT is at hand."""
    obstacle: str | None = None
    """Why it cannot run here."""

    @property
    def lacks_model(self) -> bool:
        return self.model is None and self.variant.source.kind == "litgpt"


@dataclass
class Plan:
    loaded: LoadedCase
    options: Options
    jobs: Jobs
    scale_reason: str | None
    """Why this is the largest scale here; None where the user chose it."""
    variants: list[Planned]
    site: Site
    machine: Machine
    """One of the site's."""

    @property
    def scale(self) -> Scale:
        return self.jobs.scale

    @property
    def cells(self) -> list[list[Planned]]:
        return [list(group) for _, group in groupby(self.variants, key=lambda each: each.variant.cell)]

    @property
    def obstacle(self) -> str | None:
        """Why no variant can run here, if none can."""
        obstacles = [each.obstacle for each in self.variants]
        if not all(obstacles):
            return None
        return min(map(str, obstacles), key=lambda each: each.startswith(_NOT_RUN))

    def nodes_of(self, planned: Planned, launch: Launch) -> int:
        spread = self.site.has_nodes and self.scale != "one-gpu" and launch.job.processes > 1
        return planned.variant.nodes if spread else 1

    @property
    def most_nodes(self) -> int:
        return max(self.nodes_of(each, launch) for each in self.variants for launch in each.launches)

    @property
    def needs_gpu(self) -> str:
        timed = "step_time" in self.jobs.checks and any(each.variant.meaning.ranks > 1 for each in self.variants)
        arguments = self.options.arguments("full" if timed else "one-gpu")
        return f"CPU ranks cannot decide this; on a GPU machine: repro {arguments}"

    def refresh(self) -> None:
        """Check each variant against all that is known of its software by now."""
        case = self.loaded.case
        checks = [each.check for each in (case.bug.claims if case.bug else case.invariants)]
        oom = ["completes"] if case.bug and case.bug.claims_out_of_memory else []
        hopeless = self.scale == "cpu" and checks and set(checks) <= {*NEED_A_GPU, *oom}
        for each in self.variants:
            if each.lacks_model and (catalogue := each.software.catalogue):
                each.model = full_model(each.variant, catalogue)
                each.launches = self.jobs.launches(each.variant, each.model)
            try:
                if hopeless:
                    raise CannotRun(self.needs_gpu)
                each.software.require_support(each.variant, on_cpu=self.scale == "cpu")
            except CannotRun as error:
                each.obstacle = each.obstacle or str(error)
        if {"completes", *OWN_CHECKS} & set(checks) or self.jobs.measures:
            return
        for cell in self.cells:  # One variant alone would have nothing to be compared with.
            blocked = [each.variant.name for each in cell if each.obstacle]
            if blocked and (len(cell) - len(blocked) < 2 or cell[0].obstacle):
                for each in cell:
                    each.obstacle = each.obstacle or f"{_NOT_RUN} {blocked[0]} cannot run"

    def question(self) -> Question:
        case = self.loaded.case
        matches = {each.software.match for each in self.variants}
        order: tuple[StackMatch, ...] = ("different", "approximate", "exact")
        match = next(each for each in order if each in matches)
        return Question(
            case=self.loaded.name,
            scale=self.scale,
            stack_match=match,
            units=[_unit(each) for each in self.variants],
            invariants=case.invariants,
            bug=case.bug,
            expected="reproduced" if case.bug and not self.options.fixed else "not_reproduced",
            gpu_memory=case.gpu_memory,
            reported=case.reported,
            doubts=self._doubts(match),
            needs_gpu=self.needs_gpu,
            other_ranks=self._other_ranks,
        )

    @property
    def _other_ranks(self) -> str | None:
        loaded = self.loaded
        if loaded.case.bug is None or loaded.ranks == loaded.stated_ranks:
            return None
        return f"the report has {count(loaded.stated_ranks, 'rank')} and this run {loaded.ranks}"

    def _doubts(self, match: StackMatch) -> list[str]:
        doubts, case = [], self.loaded.case
        firsts = [[model for each in cell if (model := each.launches[0].model)] for cell in self.cells]
        if any(each.lost_differences(cell[0]) for cell in firsts for each in cell):
            doubts.append("shrinking erased a difference between the variants' models")
        if case.bug is None:
            return doubts
        if self.scale not in (case.bug.only_at or [*case.bug.shows_at, "full"]):
            doubts.append(f"scale {self.scale} is not known to show the bug")
        if match == "different":
            doubts.append("these are not the case's versions")
        if self._other_ranks:
            doubts.append(self._other_ranks)
        if len(self.cells) < len(case.matrix) and any(claim.cell is None for claim in case.bug.claims):
            doubts.append("not every cell was run")
        if case.bug.claims_out_of_memory and case.gpu_memory is None:
            doubts.append("the case does not state the reporter's gpu_memory")
        return doubts


def _unit(planned: Planned) -> Unit:
    config, variant = planned.model.full if planned.model else {}, planned.variant
    launches = [each.name for each in planned.launches]
    return Unit(variant.cell, variant.name, launches, config.get("n_layer"), bool(config.get("n_expert")))


def make_plan(options: Options, machine: Machine) -> Plan:
    """Uses no network and installs nothing."""
    whole = load_case(options.source or find_case(options.case), options.nodes, options.ranks_per_node)
    loaded = _chosen_cells(whole, options.cells)
    site, pins = _site(options), _asked_pins(options, loaded)
    machine, pinned_torch = node_of(site, machine), _torch_is_under_test(whole, pins)
    wanted_of_site = (loaded.variants, Jobs(loaded, "one-gpu", machine.gpu_bytes).needs_values, machine, site)
    scale, reason = (options.scale, None) if options.scale else largest_scale(*wanted_of_site)
    if reason and (bug := loaded.case.bug) and bug.only_at and scale not in bug.only_at:
        listed = [each for each in get_args(Scale) if each in bug.only_at]
        scale = next((each for each in reversed(listed) if not unavailable(each, *wanted_of_site)), listed[0])
        reason = f"the bug exists only at scale {listing(listed)}"
    jobs = Jobs(loaded, scale, machine.gpu_bytes)
    obstacle = unavailable(scale, *wanted_of_site)
    gpu_lock = scale != "cpu" and site.runtime == "venv" and not this_image()  # An image is the same at every scale.
    variants: list[Planned] = []
    for variant in loaded.variants:
        stack = variant.stack.for_gpus() if gpu_lock else variant.stack
        wanted = override(variant.pins, pins)
        known = (each.software for each in variants if (each.software.stack, each.software.pins) == (stack, wanted))
        software = next(known, None) or (
            Software(stack, wanted, site, {}, False, as_found=True)
            if options.inside
            else Software.of(stack, wanted, site, pinned_torch, options.locks)
        )
        software.needs_catalogue |= variant.source.kind == "litgpt"
        variants.append(Planned(variant, software, jobs.launches(variant, None), obstacle=obstacle))
        if options.inside and (variant.own_pins or pins or stack.spec != variants[0].software.stack.spec):
            raise BadInput("--inside installs nothing, so it takes no pins, and no variant with a stack of its own")
        if site.runtime == "current" and stack.spec != variants[0].software.stack.spec:
            variants[-1].obstacle = obstacle or "runtime current cannot give a variant a stack of its own"
    plan = Plan(loaded, options, jobs, reason, variants, site, machine)
    plan.refresh()
    return plan


def _site(options: Options) -> Site:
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


def _asked_pins(options: Options, loaded: LoadedCase) -> list[str]:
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
