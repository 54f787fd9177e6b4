"""The reasons why a run might pass though the reported bug is there. With any, a pass is inconclusive.

The variants on which a report's claims rest.
"""

from repro.case.invariants import Bug
from repro.case.load import LoadedCase
from repro.case.variant import Variant
from repro.checks.table import MEASURED_CHECKS
from repro.registry.scales import ScaleSpec
from repro.results.run_spec import StackMatch
from repro.run.jobs import JobBuilder
from repro.utils.text import count


def doubts_about_a_pass(jobs: JobBuilder, match: StackMatch) -> list[str]:
    case, doubts = jobs.loaded.case, []
    if case.bug is None:
        return []
    if not _is_known_to_show(case.bug, jobs.scale):
        doubts.append(f"scale {jobs.scale.name} is not known to show the bug")
    if match == "different":
        doubts.append("these are not the case's versions")
    if ranks := other_ranks(jobs.loaded):
        doubts.append(ranks)
    cells = {variant.cell for variant in jobs.loaded.variants}
    if len(cells) < len(case.matrix) and any(claim.cell is None for claim in case.bug.claims):
        doubts.append("not every cell was run")
    if case.bug.claims_out_of_memory and not jobs.gpu.is_stated:
        doubts.append("the case does not state the reporter's gpu_memory")
    if case.bug.claims_out_of_memory and jobs.gpu.departure:
        doubts.append(jobs.gpu.departure)
    return doubts


def other_ranks(loaded: LoadedCase) -> str | None:
    """Return how the run's rank count departs from the report's, if it does."""
    if loaded.case.bug is None or loaded.ranks == loaded.stated_ranks:
        return None
    return f"the report has {count(loaded.stated_ranks, 'rank')} and this run {loaded.ranks}"


def _is_known_to_show(bug: Bug, scale: ScaleSpec) -> bool:
    known = bug.only_at or bug.shows_at
    if scale.name in known or (scale.is_as_reported and not bug.only_at):
        return True
    is_measured = bug.claims_out_of_memory or any(claim.check in MEASURED_CHECKS for claim in bug.claims)
    return scale.values_as_at in known and not is_measured


def claimed_variants(loaded: LoadedCase) -> list[Variant]:
    """Return those that could meet a claim, with their references. A case with no bug needs all of its variants."""
    bug = loaded.case.bug
    if bug is None:
        return loaded.variants
    references = {variant.cell: variant for variant in reversed(loaded.variants)}
    return [
        variant
        for variant in loaded.variants
        if any(
            claim.cell in (None, variant.cell)
            and (claim.variant in (None, variant.name) or variant is references[variant.cell])
            for claim in bug.claims
        )
    ]
