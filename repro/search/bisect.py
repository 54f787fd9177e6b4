"""Finds the two neighbouring builds between which a bug came or went: versions of a package, or images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from packaging.version import InvalidVersion, Version

from repro.launch.launchers.docker_hosts import daemons_of
from repro.protocol.job import FORMAT
from repro.run.plan import Plan
from repro.run.planner import make_plan
from repro.search.probe import FEW_LAYERS, ProbeOutcome, Prober, ProbeResult, has_layers_to_spare, quicker
from repro.stack.pin_sources import published
from repro.stack.spec import check_pin, override, package_name
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun
from repro.utils.text import count

BuildProbe = Callable[[str, int | None], tuple[ProbeResult, str | None]]
"""Probes a build, with a limit on layers or none. It returns the result and the build's date."""


@dataclass(frozen=True)
class Boundary:
    """Where the outcome changes. Any builds between `before` and `after` could not be decided."""

    kind: Literal["break", "fix", "no_change", "undecided"]
    before: int
    after: int


@dataclass(frozen=True)
class Probed:
    """The outcome of one build. docs/searches.md describes the fields, which are keys of the JSON."""

    build: str
    date: str | None
    outcome: ProbeOutcome
    reason: str
    folder: str | None
    cached: bool
    layers: int | None = None
    """The number of layers that were measured, if that is fewer than the model has."""


@dataclass(frozen=True)
class Bisected:
    """The result of a bisection. docs/searches.md describes the fields, which are keys of the JSON."""

    format: int
    case: str
    scale: str
    package: str | None
    """The package whose versions were tried, or None for images."""
    kind: str
    """`break`, `fix`, `no_change` or `undecided`."""
    before: str | None
    after: str | None
    before_date: str | None
    after_date: str | None
    untested: list[str]
    """The builds between `before` and `after`, which could not be decided."""
    probes: list[Probed]
    """Every build that was tried, the oldest first."""

    @property
    def exit_code(self) -> int:
        """0 if two neighbouring builds were found, 1 if both ends are alike, and otherwise 3."""
        return 1 if self.kind == "no_change" else 3 if self.kind == "undecided" or self.untested else 0


def bisect(builds: int, probe: Callable[[int], ProbeOutcome]) -> Boundary:
    """Find one change of outcome among builds that are numbered from the oldest. No build is probed twice."""
    low, high = 0, builds - 1
    oldest, newest = probe(low), probe(high)
    if not {oldest, newest} <= {"shows", "passes"}:
        return Boundary("undecided", low, high)
    if oldest == newest:
        return Boundary("no_change", low, high)
    skipped: list[int] = []
    while (build := _next_build(low, high, skipped)) is not None:
        outcome = probe(build)
        if outcome == oldest:
            low = build
        elif outcome == newest:
            high = build
        else:
            skipped.append(build)
    return Boundary("break" if newest == "shows" else "fix", low, high)


def _next_build(low: int, high: int, skipped: list[int]) -> int | None:
    """Return the middle of the longest run of untried builds, since builds that cannot be decided come in runs."""
    tried = [low, *sorted(build for build in skipped if low < build < high), high]
    start, end = max(pairwise(tried), key=lambda pair: pair[1] - pair[0])
    return (start + end) // 2 if end - start > 1 else None


def over_versions(plan: Plan, package: str, ends: tuple[str, str], prober: Prober, progress: Progress) -> Bisected:
    """Bisect the published versions of a package between two ends, which may be given in either order."""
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

    _require_runnable(plan_of(oldest), plan_of(newest))
    dates = published(package, oldest, newest, progress)
    if missing := [end for end in ends if Version(end) not in map(Version, dates)]:
        raise BadInput(f"the index has no {package} {missing[0]}, or it was yanked")

    def probe(version: str, layers: int | None) -> tuple[ProbeResult, str | None]:
        return prober(quicker(plan_of(version), layers)), str(dates[version]) if dates[version] else None

    return _search(plan, package, list(dates), probe, progress)


def over_images(plan: Plan, images: list[str], prober: Prober, progress: Progress) -> Bisected:
    """Bisect a list of images, the oldest first. The case runs on each image's own packages."""
    if len(images) < 2 or len(set(images)) < len(images):
        raise BadInput("--image: give two or more different images, the oldest first")
    plans = {image: make_plan(replace(plan.options, inside=image), plan.machine) for image in images}
    _require_runnable(*plans.values())
    daemon = daemons_of(plans[images[0]].site)[0]
    daemon.image_id(images[0])  # If the daemon does not answer, that must not be taken for a fault of one image.

    def probe(image: str, layers: int | None) -> tuple[ProbeResult, str | None]:
        try:
            image_id = daemon.ensure_image(image, progress)
        except CannotRun as error:
            return ProbeResult("unknown", str(error)), None
        return prober(quicker(plans[image], layers), image_id), daemon.built_on(image_id)

    return _search(plans[images[0]], None, images, probe, progress)


def _require_runnable(*plans: Plan) -> None:
    if all(plan.skip_reason for plan in plans):
        raise CannotRun(plans[0].skip_reason)


def bisect_on_few_layers(builds: int, outcome_of: Callable[[int, int | None], ProbeOutcome]) -> Boundary | None:
    """Bisect with a few layers, which is quick. Return the boundary only if the whole model confirms both its sides."""
    boundary = bisect(builds, lambda index: outcome_of(index, FEW_LAYERS))
    if boundary.kind not in ("break", "fix"):
        return None
    sides = (boundary.before, boundary.after)
    showing, passing = sides if boundary.kind == "fix" else reversed(sides)
    return boundary if outcome_of(showing, None) == "shows" and outcome_of(passing, None) == "passes" else None


def _search(plan: Plan, package: str | None, builds: list[str], probe: BuildProbe, progress: Progress) -> Bisected:
    progress(f"Bisecting {count(len(builds), 'build')}")
    probed: dict[int, Probed] = {}

    def outcome_of(index: int, layers: int | None = None) -> ProbeOutcome:
        try:
            result, date = probe(builds[index], layers)
        except BadInput as error:  # For example, this build of LitGPT lacks the model.
            result, date = ProbeResult("unknown", str(error)), None
        folder = str(result.folder) if result.folder else None
        probed[index] = Probed(builds[index], date, result.outcome, result.reason, folder, result.cached, layers)
        depth = f" at {count(layers, 'layer')}" if layers else ""
        progress(f"{builds[index]}: {result.outcome}{depth}{' (from the cache)' if result.cached else ''}")
        return result.outcome

    boundary = bisect_on_few_layers(len(builds), outcome_of) if has_layers_to_spare(plan) else None
    if boundary is None:
        probed.clear()
        boundary = bisect(len(builds), outcome_of)
    probes = [probed[index] for index in sorted(probed)]
    result = Bisected(FORMAT, plan.loaded.name, plan.scale, package, boundary.kind, None, None, None, None, [], probes)
    if boundary.kind not in ("break", "fix"):
        return result
    before, after, untested = (
        probed[boundary.before],
        probed[boundary.after],
        builds[boundary.before + 1 : boundary.after],
    )
    return replace(
        result,
        before=before.build,
        after=after.build,
        before_date=before.date,
        after_date=after.date,
        untested=untested,
    )
