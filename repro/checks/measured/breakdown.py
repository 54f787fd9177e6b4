"""Where the memory went at a variant's peak, and what makes up its gap to the reference."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from repro.base.text import gigabytes, listing
from repro.checks.evidence import Trained
from repro.checks.measured.peak import Peak, along_line
from repro.checks.measured.tensors import counted, grouped
from repro.checks.subject import Subject, depth
from repro.contract import records
from repro.contract.records import MemoryKind, Share, Tensors

_Sizes = Counter[tuple[MemoryKind, str | None]]
_Key = TypeVar("_Key")
_WORTH_NAMING = 0.05


@dataclass(frozen=True)
class Gap:
    size: int
    attributed: float
    """The share of it that has a kind."""
    by_kind: dict[MemoryKind, int]
    by_module: list[Share]
    """Both with the largest contribution first. One that narrows the gap is negative."""


def shares_at(peak: Peak, subject: Subject) -> list[Share]:
    """They add up to the peak: what the traced step does not account for is unattributed."""
    sizes = _at_peak(peak, subject, lambda breakdown: _as_sizes(breakdown.shares))
    sizes["unattributed", None] += peak.figure - sum(sizes.values())
    return _as_shares(sizes)


def tensors_at(peak: Peak, subject: Subject) -> list[Tensors]:
    return grouped(_at_peak(peak, subject, lambda breakdown: counted(breakdown.tensors)))


def _at_peak(peak: Peak, subject: Subject, amounts: Callable[[records.Breakdown], Counter[_Key]]) -> Counter[_Key]:
    """Return the amounts in the traced step of the launch that gave the peak, or extrapolate them as it was."""
    if peak.basis != "extrapolated":
        return amounts(_traced(subject.unlimited.passes["main"] if peak.needed else subject.measured, peak.rank))
    passes = sorted((launched.passes["main"] for launched in subject.shallow), key=depth)[-2:]
    lower, upper = (amounts(_traced(trained, 0)) for trained in passes)
    depths, layers = (depth(passes[0]), depth(passes[1])), subject.unit.layers or 0
    return Counter({key: round(along_line(depths, (lower[key], upper[key]), layers)) for key in lower | upper})


def by_kind(shares: list[Share]) -> dict[MemoryKind, int]:
    sizes: Counter[MemoryKind] = Counter()
    for share in shares:
        sizes[share.kind] += share.size
    return dict(sizes.most_common())


def gap_between(ours: list[Share], theirs: list[Share]) -> Gap:
    sizes = _as_sizes(ours)
    sizes.subtract(_as_sizes(theirs))
    shares, size = _as_shares(sizes), sum(sizes.values())
    kinds = by_kind(shares)
    unexplained = abs(kinds.get("unattributed", 0))
    return Gap(size, max(0.0, 1 - unexplained / abs(size)) if size else 1.0, kinds, shares)


def largest(shares: list[Share]) -> str:
    """The kinds that matter in `shares`, each with its largest module where that is most of it."""
    kinds, phrases = by_kind(shares), []
    total = sum(abs(size) for size in kinds.values())
    for kind, size in kinds.items():
        if abs(size) > _WORTH_NAMING * total:
            modules = [each for each in shares if each.kind == kind and each.module and size / 2 < each.size <= size]
            where = f" ({gigabytes(modules[0].size)} in {modules[0].module})" if modules else ""
            phrases.append(f"{kind} {gigabytes(size)}{where}")
    return listing(phrases or ["nothing"])


def _traced(trained: Trained, rank: int) -> records.Breakdown:
    return trained.launched.read(records.Breakdown, trained.folders[rank] / records.BREAKDOWN)


def _as_sizes(shares: list[Share]) -> _Sizes:
    return Counter({(each.kind, each.module): each.size for each in shares})


def _as_shares(sizes: _Sizes) -> list[Share]:
    return [Share(kind, module, size) for (kind, module), size in sizes.most_common() if size]
