"""Reads the collectives that the ranks of a script began, and says where they differ or wait for each other."""

import re
from collections import defaultdict

from repro.protocol import records
from repro.protocol.job import Job
from repro.results.reader import LaunchRecords
from repro.utils.text import listing

_POINT_TO_POINT = ("send", "recv", "recv_any_source")


def deadlocked_ranks(launch: LaunchRecords) -> list[records.WaitingRank]:
    """Return where each rank was waiting if the launch ended in a deadlock, and otherwise nothing."""
    return launch.read_optional(list[records.WaitingRank], launch.rank_folders[0] / records.DEADLOCK) or []


def is_deadlock_with_nccl(waiting: list[records.WaitingRank], job: Job) -> bool:
    """Return whether a deadlock would be one with real GPUs too.

    NCCL does not make the host wait, so a rank would have gone on to meet another that waits on the CPU. It also
    buffers a small send, where gloo waits for the receiver.
    """
    on_gpu = [rank.collective for rank in waiting if rank.collective and rank.collective.is_on_gpu]
    if not (job.computes_on_virtual_gpu and on_gpu):
        return True
    return len(on_gpu) == len(waiting) and all(collective.name != "send" for collective in on_gpu)


def describe_waiting(waiting: list[records.WaitingRank]) -> str:
    """Return a clause that gives the collective and the line of every rank."""
    ranks_by_place = defaultdict(list)
    for rank in waiting:
        what = _name_and_size(rank.collective) if rank.collective else rank.function
        ranks_by_place[f"in {what} at {rank.line}"].append(str(rank.rank))
    return listing(
        f"ranks {', '.join(ranks)} wait {place}" if ranks[1:] else f"rank {ranks[0]} waits {place}"
        for place, ranks in ranks_by_place.items()
    )


def differing_collectives(launch: LaunchRecords) -> str | None:
    """Return a clause on the first collective of a process group that two ranks began differently, if there is one."""
    by_group: dict[tuple[str, tuple[int, ...]], dict[int, list[records.Collective]]] = {}
    is_cut = False  # If a log is, what it lacks may still have been begun.
    for path in sorted(launch.folder.glob(f"rank-*/{records.COLLECTIVES.format('*')}")):
        if number := re.search(r"\d+", path.name):
            collectives = launch.read_lines(records.Collective, path)
            is_cut |= len(collectives) >= records.MOST_COLLECTIVES
            for collective in collectives:
                if collective.name not in _POINT_TO_POINT:
                    by_rank = by_group.setdefault((collective.group, collective.ranks), {})
                    by_rank.setdefault(int(number[0]), []).append(collective)
    ended = [rank for rank, folder in enumerate(launch.rank_folders) if (folder / "main" / records.SUMMARY).exists()]
    if is_cut:
        ended = []
    for (_, members), by_rank in by_group.items():
        for index in range(max(map(len, by_rank.values()))):
            begun = {rank: logged[index] for rank, logged in sorted(by_rank.items()) if index < len(logged)}
            kinds = {_name_and_size(collective): rank for rank, collective in reversed(begun.items())}
            places = [f"{kind} at {begun[rank].line} on rank {rank}" for kind, rank in reversed(kinds.items())]
            places += [
                f"missing on rank {rank}, which ended" for rank in ended if rank in members and rank not in begun
            ][:1]
            if len(places) > 1:
                return f"the ranks' collectives differ: number {index + 1} of their group is {listing(places)}"
    return None


def _name_and_size(collective: records.Collective) -> str:
    return f"{collective.name} of {collective.size}" if collective.size else collective.name
