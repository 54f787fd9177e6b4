"""`repro shrink`: finds a small case that fails in the same way, and the settings that the failure needs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from repro.case.invariants import Bug
from repro.protocol.job import FORMAT
from repro.run.folder import RECORDS
from repro.run.plan import Plan
from repro.run.planner import make_plan
from repro.run.prepare import resolve_stacks
from repro.search.dimensions import Dimension, Point, case_at, dimensions_of
from repro.search.expanded_case import ExpandedCase, expand_case, spell_out_executors, write_expanded
from repro.search.probe import ProbeOutcome, Prober, ProbeResult, quicker, signature_of
from repro.stack.lock import digest
from repro.stack.uv import Progress
from repro.utils.cache import held_part
from repro.utils.errors import BadInput, CannotRun


@dataclass(frozen=True)
class SearchState:
    """The smallest point at which the bug is known to show."""

    point: Point
    refused: dict[str, ProbeOutcome]
    """By dimension: the outcome of its next smaller choice at this very point, where that was tried."""

    @property
    def untried(self) -> list[str]:
        """The dimensions that might still become smaller."""
        return [name for name, choice in self.point.items() if choice and name not in self.refused]


def shrink(start: Mapping[str, int], probe: Callable[[Point], ProbeOutcome]) -> Iterator[SearchState]:
    """Search for a point at which the bug shows and no single dimension can take its next smaller choice.

    The bug must show at `start`. The best state so far is yielded before the first probe and after each one, so the
    caller may stop at any time.
    """
    best = SearchState(dict(start), {})
    yield best
    for name in start:  # The smallest choice is tried first, since success makes every later probe quicker.
        low = 0
        while low < best.point[name]:
            choice = (low + best.point[name]) // 2 if low else 0
            after = _after_trying(best, name, choice, probe)
            low, best = low if after.point != best.point else choice + 1, after
            yield best
    while best.untried:  # Shrinking one dimension may have freed another.
        best = _after_trying(best, best.untried[0], best.point[best.untried[0]] - 1, probe)
        yield best


def _after_trying(best: SearchState, name: str, choice: int, probe: Callable[[Point], ProbeOutcome]) -> SearchState:
    point = best.point | {name: choice}
    outcome = probe(point)
    if outcome == "shows":
        return SearchState(point, {})
    return SearchState(best.point, best.refused | ({name: outcome} if choice == best.point[name] - 1 else {}))


@dataclass(frozen=True)
class RequiredSetting:
    """A dimension that did not reach its smallest choice."""

    name: str
    value: str
    instead: str
    """The next smaller choice."""
    outcome: ProbeOutcome | None
    """What that choice gave, or None if the time ran out before it was tried."""

    def __str__(self) -> str:
        gives = {"passes": "it passes", "differs": "it fails in another way", "unknown": "nothing is decided"}
        instead = "without it" if self.instead == "none" else f"with {self.instead}"
        return f"{self.value}: {gives[self.outcome]} {instead}" if self.outcome else self.value


@dataclass(frozen=True)
class Smallest:
    """The result of `repro shrink`. docs/searches.md describes the fields, which are keys of the JSON."""

    format: int
    case: str
    scale: str
    file: str
    finished: bool
    reduced: dict[str, str]
    """For each dimension that became smaller, its old and its new value."""
    necessary: list[RequiredSetting]
    undecided: list[RequiredSetting]
    probes: int


class NotShown(Exception):
    """The case as it stands passes, or fails in another way than its report, so there is nothing to shrink."""


def minimize(plan: Plan, out: Path, seconds: float, prober: Prober, progress: Progress) -> Smallest:
    """Shrink a case until no probe is left, the time is up or the user interrupts. Write the best case to `out`."""
    plan = quicker(plan)
    deadline, original = time.monotonic() + seconds, prober(plan)
    if original.outcome == "unknown":
        raise CannotRun(f"there is nothing to shrink, since the case is undecided here: {original.reason}")
    if original.outcome != "shows" or original.verdict is None:
        raise NotShown(f"there is nothing to shrink, since the case does not reproduce here: {original.reason}")
    plan = resolve_stacks(plan, progress)  # That run has cached the locks and the models' sizes.
    case, variants = expand_case(plan, original.verdict)
    if original.folder and not plan.runs_on_cpu_only:
        spell_out_executors(case, variants, original.folder / RECORDS)
    dimensions = dimensions_of(case, variants, plan)
    if plan.loaded.case.bug is None and prober.signatures:  # The violated checks have become claims.
        prober.signatures[None] = signature_of(original.verdict, Bug.model_validate(case["bug"]))
    results: dict[str, ProbeResult] = {}

    def run(edited: ExpandedCase) -> ProbeResult:
        path = held_part("probe-cases") / digest(repr(edited), repr(plan.loaded.files)) / f"{plan.loaded.name}.yaml"
        as_written = replace(plan.options, source=None, nodes=None, ranks_per_node=None, pins=[], cells=[])
        try:
            write_expanded(edited, variants, path, [])
            return prober(make_plan(replace(as_written, case=str(path), scale=plan.scale), plan.machine))
        except BadInput as error:  # For example, sharding_size no longer divides the ranks.
            return ProbeResult("unknown", str(error))

    def probe(point: Point) -> ProbeOutcome:
        edited = case_at(point, case, dimensions)
        if repr(edited) not in results:
            changed = [dimension for dimension in dimensions if point[dimension.name] != best.point[dimension.name]]
            results[repr(edited)] = result = run(edited)
            change = "".join(f"{dimension.name}, {dimension.describe(point[dimension.name])}" for dimension in changed)
            progress(f"{change or 'the start'}: {result.outcome}{' (from the cache)' if result.cached else ''}")
        return results[repr(edited)].outcome

    best = SearchState({dimension.name: len(dimension.smaller) for dimension in dimensions}, {})
    if len(variants) < len(plan.variants) and probe(best.point) != "shows":
        reason = next(iter(results.values())).reason
        raise CannotRun(f"the bug does not show without the case's other variants: {reason}")
    with suppress(KeyboardInterrupt):
        states = shrink(best.point, probe)
        while time.monotonic() < deadline and (state := next(states, None)):
            best = state
    smallest = _summarize(plan, out, best, dimensions, len(results) + 1)
    heading = f"{plan.loaded.name}, shrunk by `repro shrink`.{' It needs:' if smallest.necessary else ''}"
    comments = [heading, *(f"- {setting}" for setting in smallest.necessary)]
    write_expanded(case_at(best.point, case, dimensions), variants, out, comments)
    return smallest


def _summarize(plan: Plan, out: Path, best: SearchState, dimensions: list[Dimension], probes: int) -> Smallest:
    result = Smallest(FORMAT, plan.loaded.name, plan.scale, str(out), not best.untried, {}, [], [], probes)
    for dimension in dimensions:
        name, choice = dimension.name, best.point[dimension.name]
        if choice < len(dimension.smaller):
            result.reduced[name] = f"{dimension.original} -> {dimension.describe(choice)}"
        if choice:
            kept = RequiredSetting(
                name, dimension.describe(choice), dimension.describe(choice - 1), best.refused.get(name)
            )
            (result.necessary if kept.outcome in ("passes", "differs") else result.undecided).append(kept)
    return result
