"""Where the memory went at a variant's peak, and what makes up its gap to the reference."""

from collections import Counter
from dataclasses import dataclass

from repro.base.text import gigabytes, listing
from repro.checks.evidence import Trained
from repro.checks.measured.peak import Peak, along_line
from repro.checks.subject import Subject, depth
from repro.contract import records
from repro.contract.records import MemoryKind, Share

_Sizes = Counter[tuple[MemoryKind, str | None]]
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
    if peak.basis == "measured":
        sizes = _traced(subject.measured, peak.rank)
    else:
        passes = sorted((each.passes["main"] for each in subject.shallow), key=depth)[-2:]
        depths, (lower, upper) = (depth(passes[0]), depth(passes[1])), (_traced(each, 0) for each in passes)
        layers = subject.unit.layers or 0
        sizes = Counter({key: round(along_line(depths, (lower[key], upper[key]), layers)) for key in lower | upper})
    sizes["unattributed", None] += peak.allocated - sum(sizes.values())
    return _as_shares(sizes)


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


def _traced(trained: Trained, rank: int) -> _Sizes:
    return _as_sizes(trained.launched.read(records.Breakdown, trained.folders[rank] / records.BREAKDOWN).shares)


def _as_sizes(shares: list[Share]) -> _Sizes:
    return Counter({(each.kind, each.module): each.size for each in shares})


def _as_shares(sizes: _Sizes) -> list[Share]:
    return [Share(kind, module, size) for (kind, module), size in sizes.most_common() if size]
