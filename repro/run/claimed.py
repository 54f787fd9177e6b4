"""The variants on which a report's claims rest."""

from repro.case.load import LoadedCase
from repro.case.variant import Variant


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
