"""Finds a point at which a bug still shows, and at which no single dimension can take its next smaller choice.

Shrinks a real case, within a budget.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from repro.case.invariants import Bug
from repro.protocol.job import FORMAT
from repro.run.folder import RECORDS
from repro.run.plan import Plan, make_plan
from repro.search.dimensions import Dimension, Point, at, dimensions_of
from repro.search.expanded_case import ExpandedCase, flattened, spell_out_executors, write_flat
from repro.search.outcome import Outcome
from repro.search.probe import Prober, ProbeResult, quicker, signature_of
from repro.stack.lock import digest
from repro.stack.uv import Progress
from repro.utils.cache import held_part
from repro.utils.errors import BadInput, CannotRun


@dataclass(frozen=True)
class Shrunk:
    point: Point
    refused: dict[str, Outcome]
    """What the next smaller choice of a dimension gives at this very point, where that was tried."""

    @property
    def untried(self) -> list[str]:
        return [name for name, choice in self.point.items() if choice and name not in self.refused]


def shrink(start: Mapping[str, int], probe: Callable[[Point], Outcome]) -> Iterator[Shrunk]:
    """The best so far: before the first probe, and after each. The caller may stop at any time. `start` shows."""
    best = Shrunk(dict(start), {})
    yield best
    for name in start:  # Boldly at first, since every later probe is the quicker for it.
        low = 0
        while low < best.point[name]:
            choice = (low + best.point[name]) // 2 if low else 0
            after = _tried(best, name, choice, probe)
            low, best = low if after.point != best.point else choice + 1, after
            yield best
    while best.untried:  # One dimension may have freed another.
        best = _tried(best, best.untried[0], best.point[best.untried[0]] - 1, probe)
        yield best


def _tried(best: Shrunk, name: str, choice: int, probe: Callable[[Point], Outcome]) -> Shrunk:
    point = best.point | {name: choice}
    outcome = probe(point)
    if outcome == "shows":
        return Shrunk(point, {})
    return Shrunk(best.point, best.refused | ({name: outcome} if choice == best.point[name] - 1 else {}))


@dataclass(frozen=True)
class RequiredSetting:
    """A dimension that did not reach its smallest choice."""

    name: str
    value: str
    instead: str
    """The next smaller choice."""
    outcome: Outcome | None
    """Of that; None if time ran out."""

    def __str__(self) -> str:
        gives = {"passes": "it passes", "differs": "it fails in another way", "unknown": "nothing is decided"}
        instead = "without it" if self.instead == "none" else f"with {self.instead}"
        return f"{self.value}: {gives[self.outcome]} {instead}" if self.outcome else self.value


@dataclass(frozen=True)
class Smallest:
    format: int
    case: str
    scale: str
    file: str
    finished: bool
    reduced: dict[str, str]
    """By dimension: from what to what."""
    necessary: list[RequiredSetting]
    undecided: list[RequiredSetting]
    probes: int


class NotShown(Exception):
    """The case passes or fails otherwise, as it stands."""


def minimize(plan: Plan, out: Path, seconds: float, prober: Prober, progress: Progress) -> Smallest:
    """Writes the best case so far to `out` once no probe is left, the time is up, or the user interrupts."""
    plan = quicker(plan)
    deadline, whole = time.monotonic() + seconds, prober(plan)
    if whole.outcome == "unknown":
        raise CannotRun(f"there is nothing to shrink, since the case is undecided here: {whole.reason}")
    if whole.outcome != "shows" or whole.verdict is None:
        raise NotShown(f"there is nothing to shrink, since the case does not reproduce here: {whole.reason}")
    plan.refresh()
    flat, planned = flattened(plan, whole.verdict)
    if whole.folder and not plan.runs_on_cpu_only:
        spell_out_executors(flat, planned, whole.folder / RECORDS)
    dimensions = dimensions_of(flat, planned, plan)
    if plan.loaded.case.bug is None and prober.signatures:  # Its checks are claims now.
        prober.signatures[None] = signature_of(whole.verdict, Bug.model_validate(flat["bug"]))
    seen: dict[str, ProbeResult] = {}

    def run(edited: ExpandedCase) -> ProbeResult:
        folder = held_part("probe-cases") / digest(repr(edited), repr(plan.loaded.files))
        path = folder / f"{plan.loaded.name}.yaml"
        as_written = replace(
            plan.options, case=str(path), source=None, nodes=None, ranks_per_node=None, pins=[], cells=[]
        )
        try:
            write_flat(edited, planned, path, [])
            return prober(make_plan(replace(as_written, scale=plan.scale), plan.machine))
        except BadInput as error:  # Such as a sharding_size that no longer divides the ranks.
            return ProbeResult("unknown", str(error))

    def probe(point: Point) -> Outcome:
        edited = at(point, flat, dimensions)
        if repr(edited) not in seen:
            changed = [each for each in dimensions if point[each.name] != best.point[each.name]]
            seen[repr(edited)] = found = run(edited)
            what = "".join(f"{each.name}, {each.describe(point[each.name])}" for each in changed) or "the start"
            progress(f"{what}: {found.outcome}{' (from the cache)' * found.cached}")
        return seen[repr(edited)].outcome

    best = Shrunk({each.name: len(each.smaller) for each in dimensions}, {})
    if len(planned) < len(plan.variants) and probe(best.point) != "shows":
        raise CannotRun(f"the bug does not show without the case's other variants: {next(iter(seen.values())).reason}")
    with suppress(KeyboardInterrupt):
        steps = shrink(best.point, probe)
        while time.monotonic() < deadline and (step := next(steps, None)):
            best = step
    result = _result(plan, out, best, dimensions, len(seen) + 1)
    needs = [f"- {each}" for each in result.necessary]
    write_flat(
        at(best.point, flat, dimensions),
        planned,
        out,
        [f"{plan.loaded.name}, shrunk by `repro shrink`." + " It needs:" * bool(needs), *needs],
    )
    return result


def _result(plan: Plan, out: Path, best: Shrunk, dimensions: list[Dimension], probes: int) -> Smallest:
    kept = [
        RequiredSetting(each.name, each.describe(choice), each.describe(choice - 1), best.refused.get(each.name))
        for each in dimensions
        if (choice := best.point[each.name])
    ]
    reduced = {
        each.name: f"{each.original} -> {each.describe(choice)}"
        for each in dimensions
        if (choice := best.point[each.name]) < len(each.smaller)
    }
    necessary = [each for each in kept if each.outcome in ("passes", "differs")]
    undecided = [each for each in kept if each not in necessary]
    return Smallest(
        FORMAT, plan.loaded.name, plan.scale, str(out), not best.untried, reduced, necessary, undecided, probes
    )
