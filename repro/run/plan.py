"""The plan of a run: a case, the options and the machine, turned into jobs and a question for the judge."""

from dataclasses import dataclass

from repro.base.errors import BadInput, CannotRun
from repro.base.text import count
from repro.case.invariants import Scale
from repro.case.load import LoadedCase, Variant, find_case, load_case
from repro.case.model import SizedModel, size_model
from repro.checks.table import CHECKS
from repro.checks.verdict import Question, StackMatch
from repro.contract.job import FORMAT, Job, Model, Pass
from repro.launch.machine import Machine
from repro.launch.site import load_site
from repro.run.options import Options
from repro.run.scale import HARDWARE, largest_scale, unavailable
from repro.run.software import Software
from repro.stack.spec import check_each_once, check_pin, override, package_name


@dataclass
class Planned:
    variant: Variant
    software: Software
    model: SizedModel | None = None
    """None until the catalogue of its LitGPT is at hand."""
    obstacle: str | None = None
    """Why it cannot run here."""


@dataclass
class Plan:
    loaded: LoadedCase
    options: Options
    scale: Scale
    scale_reason: str | None
    """Why this is the largest scale here; None where the user chose it."""
    variants: list[Planned]

    def refresh(self) -> None:
        """Check each variant against all that is known of its software by now."""
        hardware = HARDWARE[self.scale]
        for each in self.variants:
            if each.model is None and (catalogue := each.software.catalogue):
                each.model = size_model(self.loaded, each.variant, catalogue, hardware.shrunk)
            try:
                each.software.require_support(each.variant, hardware.device)
            except CannotRun as error:
                each.obstacle = each.obstacle or str(error)
        if reason := self._pointless():
            for each in self.variants:
                each.obstacle = each.obstacle or f"not run, since {reason}"

    def _pointless(self) -> str | None:
        """Why the variants that could run would decide nothing."""
        case = self.loaded.case
        checks = [each.check for each in (case.bug.claims if case.bug else case.invariants)]
        reasons = [CHECKS[check].not_on_cpu if check in CHECKS and self.scale == "cpu" else None for check in checks]
        if reasons and all(reasons):
            return reasons[0]
        blocked = [each.variant.name for each in self.variants if each.obstacle]
        if blocked and len(self.variants) - len(blocked) < 2 and "completes" not in checks:
            return f"{blocked[0]} cannot run"
        return None

    def job(self, planned: Planned) -> Job:
        case, variant, hardware = self.loaded.case, planned.variant, HARDWARE[self.scale]
        meaning = variant.meaning
        name, config = (
            (planned.model.name, planned.model.overrides) if planned.model else (variant.model, variant.config)
        )
        # Leaving the meta device gives each module new parameters, which would undo a tie.
        on_meta = "fsdp" in meaning.sharding.kind and not variant.tie_embeddings
        passes = [Pass("main", case.start)]
        # Only the judge can tell whether the starts differ. By then the compiled model would be gone.
        if case.start == "own" and any(each.check in CHECKS and CHECKS[each.check].values for each in case.invariants):
            passes.append(Pass("control", "shared"))
        dtypes = {each.dtype for each in self.loaded.variants}
        return Job(
            format=FORMAT,
            device=hardware.device,
            backend=hardware.backend,
            ranks=meaning.ranks,
            model=Model(name, config, variant.tie_embeddings, variant.dtype, on_meta),
            sharding=meaning.sharding,
            compiler=meaning.compiler,
            training=meaning.training,
            passes=passes,
            shared_start_dtype="bfloat16" if "bfloat16" in dtypes else "float32",
            sample_limit=hardware.sample_limit,
            collective_timeout=2 * case.timeout + 120,  # The host notices a hang first, and asks for stacks.
        )

    def question(self) -> Question:
        case = self.loaded.case
        matches = {each.software.match for each in self.variants}
        order: tuple[StackMatch, ...] = ("different", "approximate", "exact")
        match = next(each for each in order if each in matches)
        return Question(
            case=self.loaded.name,
            scale=self.scale,
            stack_match=match,
            variants=[each.variant.name for each in self.variants],
            invariants=case.invariants,
            bug=case.bug,
            expected="reproduced" if case.bug and not self.options.fixed else "not_reproduced",
            has_experts=any(each.model and each.model.sized.get("n_expert") for each in self.variants),
            doubts=self._doubts(match),
        )

    def _doubts(self, match: StackMatch) -> list[str]:
        doubts, bug = [], self.loaded.case.bug
        models = [each.model for each in self.variants if each.model]
        if any(each.full != models[0].full and each.sized == models[0].sized for each in models):
            doubts.append("shrinking erased the difference between the variants' models")
        if bug is None:
            return doubts
        if self.scale != "full" and self.scale not in bug.shows_at:
            doubts.append(f"scale {self.scale} is not known to show the bug")
        if match == "different":
            doubts.append("these are not the case's versions")
        if self.loaded.ranks != self.loaded.stated_ranks:
            doubts.append(f"the report has {count(self.loaded.stated_ranks, 'rank')} and this run {self.loaded.ranks}")
        return doubts


def make_plan(options: Options, machine: Machine) -> Plan:
    """Uses no network and installs nothing."""
    loaded = load_case(find_case(options.case), options.nodes, options.ranks_per_node)
    site, pins = load_site(options.site), _asked_pins(options, loaded)
    scale, reason = (options.scale, None) if options.scale else largest_scale(loaded, machine)
    variants = [Planned(each, Software.of(each.stack, override(each.pins, pins), site)) for each in loaded.variants]
    for each in variants:
        each.obstacle = unavailable(scale, loaded, machine)
        if site.runtime == "current" and each.variant.stack.spec != variants[0].variant.stack.spec:
            each.obstacle = each.obstacle or "runtime current cannot give a variant a stack of its own"
    plan = Plan(loaded, options, scale, reason, variants)
    plan.refresh()
    return plan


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
