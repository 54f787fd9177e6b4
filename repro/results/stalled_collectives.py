"""Reads the ranks' flight records, and names the collective that a launch stalled in and the ranks that did not join.

A rank that waits for NCCL keeps its CPU busy, so being busy does not tell a hang from slow work. It is a hang only if
the ranks began different collectives, or if every rank waits, sleeps or has ended, so that none can arrive.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from repro.protocol import records
from repro.protocol.flight_record import FLIGHT_RECORD, FlightRecord, RecordedCollective
from repro.results.reader import LaunchRecords
from repro.utils.text import listing, rank_list

_ASLEEP_SECONDS = 60
"""A rank that has slept for this long, or for half of its present phase, is not expected to go on. A script has
only one phase and may have good reasons to sleep, so for it only the half counts."""
_WAITS_FOR_GPU = re.compile(r"[._]synchronize\(|\.(item|tolist|cpu|wait)\(\)")
"""Matches a line at which the host waits for the GPU, and so for any collective that it has begun."""
_MOST_GROUPS = 3


@dataclass(frozen=True)
class StallDiagnosis:
    """What the flight records say of a stall."""

    summary: str
    is_hang: bool
    """Whether waiting longer could not have helped."""
    absent: list[int]
    """The ranks that others wait for."""
    all_joined: bool
    """Whether the ranks agree on every collective that they wait in, which points to the network."""


@dataclass(frozen=True)
class _Wait:
    """The first collective of one process group that some rank has begun and not finished."""

    collective: RecordedCollective
    members: list[int]
    joined: list[int]
    absent: list[int]
    difference: str | None
    """How the ranks' collectives differ, at this one or before it."""
    is_numbered_alike: bool
    """Some releases count sends and receives as collectives, so a group that has any may be numbered unevenly."""
    has_finished_elsewhere: bool
    """Whether some rank has finished it, as happens when ranks that are at work dump at different moments."""


def diagnose_stall(launch: LaunchRecords) -> StallDiagnosis | None:
    """Return what a launch's flight records show, or None if it has none or no rank waits in a collective."""
    paths = sorted(launch.folder.glob(f"rank-*/{FLIGHT_RECORD.format('*')}"))
    by_path = {path: launch.read(FlightRecord, path) for path in paths}
    ended = [rank for rank, folder in enumerate(launch.rank_folders) if _has_ended(launch, folder)]
    asleep = [record.rank for path, record in by_path.items() if _is_asleep(launch, path.parent)]
    diagnosis = diagnose(list(by_path.values()), ended, asleep)
    if diagnosis and any(_has_moved_on(launch, folder) for folder in launch.rank_folders):
        return replace(diagnosis, is_hang=False, all_joined=False)
    return diagnosis


def diagnose(flights: list[FlightRecord], ended: Collection[int], asleep: Collection[int]) -> StallDiagnosis | None:
    """Do the same for the records themselves, given the ranks that have ended and those that have long been asleep."""
    if any(record.backend == "nccl" for record in flights):
        flights = [record for record in flights if record.backend == "nccl"]
    by_rank = {record.rank: record for record in sorted(flights, key=lambda record: record.rank)}
    groups = {name: members for record in by_rank.values() for name, members in record.groups.items()}
    waits = [wait for name, members in groups.items() if (wait := _first_wait(name, members, by_rank, ended))]
    if not waits:
        return None
    waits.sort(key=lambda wait: (wait.difference is None, not wait.absent))
    waiting = {rank for wait in waits for rank in wait.joined}

    def state_of(rank: int) -> tuple[str, bool]:
        """Return what an absent rank is doing, and whether that rules out its arrival."""
        if rank not in by_rank:
            return "had ended", True
        place = f" at {by_rank[rank].line}" if by_rank[rank].line else ""
        if rank in waiting and (rank in asleep or _WAITS_FOR_GPU.search(by_rank[rank].source)):
            return f"stood waiting for another collective{place}", True
        return (f"slept{place}", True) if rank in asleep else (f"kept working{place}", False)

    states = {rank: state_of(rank) for wait in waits for rank in wait.absent}
    differ = any(wait.difference and wait.is_numbered_alike for wait in waits)
    # A rank that is at work, in whichever group, may be about to wake one that sleeps.
    everyone = {rank for members in groups.values() for rank in members}
    nobody_can_come = (
        all(wait.absent and wait.is_numbered_alike for wait in waits)
        and all(is_final for _, is_final in states.values())
        and everyone <= {*waiting, *asleep, *ended}
    )
    clauses = []
    for place, wait in enumerate(waits[:_MOST_GROUPS]):
        article = "another" if any(earlier.members == wait.members for earlier in waits[:place]) else "the"
        group = f"{article} group of {rank_list(wait.members)}"
        clauses.append(_describe(wait, group, {rank: states[rank][0] for rank in wait.absent}))
    all_joined = all(
        wait.joined == wait.members and not (wait.difference or wait.has_finished_elsewhere) for wait in waits
    )
    return StallDiagnosis("; ".join(clauses), differ or nobody_can_come, sorted(states), all_joined)


def _first_wait(
    group: str, members: list[int], flights: dict[int, FlightRecord], ended: Collection[int]
) -> _Wait | None:
    """Return the group's first unfinished collective, or None if it has none."""
    entries = {
        rank: [entry for entry in record.collectives if entry.group == group]
        for rank, record in flights.items()
        if rank in members
    }
    # Coalesced collectives share a number, and only the last entry of them is ever marked as finished.
    begun = {
        rank: {entry.number: entry for entry in listed if not entry.is_point_to_point}
        for rank, listed in entries.items()
    }
    unfinished = [entry for by_number in begun.values() for entry in _after_last_finished(by_number)]
    if not unfinished:
        return None
    first = min(unfinished, key=lambda entry: entry.number)
    joined = [rank for rank, by_number in begun.items() if max(by_number, default=0) >= first.number]
    known = [rank for rank in begun if begun[rank] or flights[rank].is_whole]
    absent = [rank for rank in members if rank not in joined and (rank in known or rank in ended)]
    every_entry = [entry for listed in entries.values() for entry in listed]
    return _Wait(
        first,
        sorted(members),
        joined,
        absent,
        _first_difference(begun, first.number),
        is_numbered_alike=not any(entry.is_point_to_point or entry.earlier_sends for entry in every_entry),
        has_finished_elsewhere=any(entry.is_finished and entry.number >= first.number for entry in every_entry),
    )


def _after_last_finished(by_number: dict[int, RecordedCollective]) -> list[RecordedCollective]:
    last = max((number for number, entry in by_number.items() if entry.is_finished), default=0)
    return [entry for number, entry in by_number.items() if number > last]


def _first_difference(begun: dict[int, dict[int, RecordedCollective]], up_to: int) -> str | None:
    """Return a clause on the first collective that two ranks began differently. NCCL may have let it finish."""
    for number in sorted({number for by_number in begun.values() for number in by_number if number <= up_to}):
        ranks_by_kind = defaultdict(list)
        for rank, by_number in begun.items():
            if entry := by_number.get(number):
                ranks_by_kind[entry.name, entry.size].append(rank)
        if len(ranks_by_kind) > 1:
            kinds = (f"{_name(begun[ranks[0]][number])} on {rank_list(ranks)}" for ranks in ranks_by_kind.values())
            return f"number {number} is {listing(kinds)}"
    return None


def _describe(wait: _Wait, group: str, states: dict[int, str]) -> str:
    if wait.difference:
        return f"the collectives of {group} differ: {wait.difference}"
    text = f"{rank_list(wait.joined)} began {_name(wait.collective)}, number {wait.collective.number} of {group}"
    ranks_by_state = defaultdict(list)
    for rank, state in states.items():
        ranks_by_state[state].append(rank)
    others = [f"{rank_list(ranks)} did not join and {state}" for state, ranks in ranks_by_state.items()]
    if unknown := [rank for rank in wait.members if rank not in (*wait.joined, *wait.absent)]:
        others.append(f"{rank_list(unknown)} left no record of that group")
    if others:
        return f"{text}, but {listing(others)}"
    if wait.has_finished_elsewhere:
        return f"{text}, and only some of them had finished it"
    return f"{text}, and it did not finish although every rank joined"


def _name(collective: RecordedCollective) -> str:
    size = f" of {collective.size}" if collective.size else ""
    return f"{collective.name}{size}" + (f" at {collective.line}" if collective.line else "")


def _has_ended(launch: LaunchRecords, rank_folder: Path) -> bool:
    """Return whether the rank had ended before the launch stalled. One that ended later may have joined after all."""
    ending = launch.read_optional(records.Exit, rank_folder / records.EXIT)
    asked_at = launch.read_optional(float, rank_folder / records.STACK_ASKED)
    return ending is not None and ending.code == 0 and (asked_at is None or ending.time < asked_at)


def _has_moved_on(launch: LaunchRecords, rank_folder: Path) -> bool:
    """Return whether the rank entered a new phase while the ranks were dumping, which shows that it was only slow."""
    asked_at = launch.read_optional(float, rank_folder / records.STACK_ASKED)
    events = launch.read_lines(records.Event, rank_folder / records.EVENTS)
    return bool(asked_at and events and events[-1].time > asked_at)


def _is_asleep(launch: LaunchRecords, rank_folder: Path) -> bool:
    """Return whether the rank, with every process that it started, had long been idle when the launch stalled."""
    seconds = launch.read_optional(float, rank_folder / records.ASLEEP)
    asked_at = launch.read_optional(float, rank_folder / records.STACK_ASKED)
    events = launch.read_lines(records.Event, rank_folder / records.EVENTS)
    if not (seconds and asked_at and events) or events[-1].time > asked_at:
        return False
    half_of_phase = (asked_at - events[-1].time) / 2
    return seconds >= (half_of_phase if launch.job.model.family.trains_itself else min(_ASLEEP_SECONDS, half_of_phase))
