"""The builds to bisect, a package's versions or a list of images, and the search's result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from repro.launch.launchers.docker_hosts import engines_of
from repro.protocol.job import FORMAT
from repro.run.plan import Plan, make_plan
from repro.search.bisect import Boundary, bisect
from repro.search.outcome import Outcome
from repro.search.probe import FEW_LAYERS, Prober, ProbeResult, has_layers_to_spare, quicker
from repro.stack.releases import published
from repro.stack.spec import check_pin, override, package_name
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun
from repro.utils.text import count


@dataclass(frozen=True)
class Probed:
    build: str
    date: str | None
    outcome: Outcome
    reason: str
    folder: str | None
    cached: bool
    layers: int | None = None
    """Where it was measured on fewer layers than the model has."""


@dataclass(frozen=True)
class Bisected:
    format: int
    case: str
    scale: str
    package: str | None
    """None for images."""
    kind: str
    """`break`, `fix`, `no_change` or `undecided`."""
    before: str | None
    after: str | None
    before_date: str | None
    after_date: str | None
    untested: list[str]
    """The builds between the two."""
    probes: list[Probed]
    """The oldest first."""

    @property
    def exit_code(self) -> int:
        return 1 if self.kind == "no_change" else 3 if self.kind == "undecided" or self.untested else 0


def over_versions(plan: Plan, package: str, ends: tuple[str, str], prober: Prober, progress: Progress) -> Bisected:
    try:
        oldest, newest = sorted(ends, key=Version)
        package = package_name(check_pin(f"{package}=={oldest}"))
    except InvalidVersion as error:
        raise BadInput(f"--from and --to: {error}") from None
    except ValueError:
        raise BadInput(f"--package: {package!r} is not the name of a package") from None
    if Version(oldest) == Version(newest):
        raise BadInput("--from and --to are the same version")

    def plan_of(version: str) -> Plan:
        pins = override(plan.options.pins, [f"{package}=={version}"])
        return make_plan(replace(plan.options, pins=pins), plan.machine)

    _require_a_chance(plan_of(oldest), plan_of(newest))
    days = published(package, oldest, newest, progress)
    for end in (each for each in ends if Version(each) not in map(Version, days)):
        raise BadInput(f"the index has no {package} {end}, or it was yanked")

    def probe(version: str, layers: int | None) -> tuple[ProbeResult, str | None]:
        return prober(quicker(plan_of(version), layers)), str(days[version]) if days[version] else None

    return _search(plan, package, list(days), probe, progress)


def over_images(plan: Plan, images: list[str], prober: Prober, progress: Progress) -> Bisected:
    if len(images) < 2 or len(set(images)) < len(images):
        raise BadInput("--image: give two or more different images, the oldest first")
    plans = {each: make_plan(replace(plan.options, inside=each), plan.machine) for each in images}
    _require_a_chance(*plans.values())
    engine = engines_of(plans[images[0]].site)[0]
    engine.image_id(images[0])  # An engine that does not answer is no fault of one image.

    def probe(image: str, layers: int | None) -> tuple[ProbeResult, str | None]:
        try:
            exact = engine.ensure_image(image, progress)
        except CannotRun as error:
            return ProbeResult("unknown", str(error)), None
        return prober(quicker(plans[image], layers), exact), engine.built_on(exact)

    return _search(plans[images[0]], None, images, probe, progress)


def _require_a_chance(*plans: Plan) -> None:
    if all(each.skip_reason for each in plans):
        raise CannotRun(plans[0].skip_reason)


def _on_few_layers(builds: int, outcome_of: Callable[[int, int | None], Outcome]) -> Boundary | None:
    """Return the boundary that few layers give, if the whole model bears it out on both of its sides."""
    boundary = bisect(builds, lambda index: outcome_of(index, FEW_LAYERS))
    if boundary.kind not in ("break", "fix"):
        return None
    showing, passing = (
        (boundary.before, boundary.after) if boundary.kind == "fix" else (boundary.after, boundary.before)
    )
    return boundary if outcome_of(showing, None) == "shows" and outcome_of(passing, None) == "passes" else None


def _search(
    plan: Plan,
    package: str | None,
    builds: list[str],
    probe: Callable[[str, int | None], tuple[ProbeResult, str | None]],
    progress: Progress,
) -> Bisected:
    progress(f"Bisecting {count(len(builds), 'build')}")
    probed: dict[int, Probed] = {}

    def outcome_of(index: int, layers: int | None = None) -> Outcome:
        try:
            seen, day = probe(builds[index], layers)
        except BadInput as error:  # Such as a LitGPT that lacks the model.
            seen, day = ProbeResult("unknown", str(error)), None
        folder = str(seen.folder) if seen.folder else None
        probed[index] = Probed(builds[index], day, seen.outcome, seen.reason, folder, seen.cached, layers)
        depth = f" at {count(layers, 'layer')}" if layers else ""
        progress(f"{builds[index]}: {seen.outcome}{depth}{' (from the cache)' if seen.cached else ''}")
        return seen.outcome

    found = _on_few_layers(len(builds), outcome_of) if has_layers_to_spare(plan) else None
    if found is None:
        probed.clear()
        found = bisect(len(builds), outcome_of)
    changed = found.kind in ("break", "fix")
    before, after = probed[found.before], probed[found.after]
    sides: tuple[str | None, str | None, str | None, str | None] = (None, None, None, None)
    if changed:
        sides = (before.build, after.build, before.date, after.date)
    untested = builds[found.before + 1 : found.after] * changed
    probes = [probed[each] for each in sorted(probed)]
    return Bisected(FORMAT, plan.loaded.name, plan.scale, package, found.kind, *sides, untested, probes)
