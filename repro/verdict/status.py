"""Derives the status of a run from its findings and the claims of its report."""

from repro.case.invariants import Bug, Claim
from repro.registry.checks import COMPLETES
from repro.results.finding import Finding, Status, earlier_wording
from repro.utils.text import listing


def candidates(claim: Claim, findings: list[Finding]) -> list[Finding]:
    """Return the findings of the claim's check, cell and variant, whatever their results.

    A claim that names no variant is about any but the reference, unless the cell has no other. The first finding of a
    cell must be its reference's.
    """
    selected = []
    for cell in dict.fromkeys(finding.cell for finding in findings if claim.cell in (None, finding.cell)):
        in_cell = [finding for finding in findings if finding.cell == cell]
        variants = list(dict.fromkeys(finding.variant for finding in in_cell))
        names = [claim.variant] if claim.variant else variants[1:] or variants
        selected += [finding for finding in in_cell if finding.check == claim.check and finding.variant in names]
    return selected


def claim_matches(claim: Claim, finding: Finding) -> bool:
    """Return whether a finding is a violation of the claim's check, with the claim's `code`, `tensor` and `says`.

    The claim's cell and variant are for `candidates` to select, and the bug's `error` is for `matches_signature`.
    """
    texts = (f"{summary}\n{finding.raw_error or ''}" for summary in (finding.summary, earlier_wording(finding.summary)))
    return (
        (finding.check, finding.result) == (claim.check, "violated")
        and claim.code in (None, finding.code)
        and claim.tensor in (None, finding.tensor)
        and any((claim.says or "").casefold() in text.casefold() for text in texts)
    )


def decide(
    findings: list[Finding], bug: Bug | None, with_signature: set[str], caveats: list[str]
) -> tuple[Status, str]:
    """Return the status of a run and the reason for it.

    `findings` are those of the main passes. `with_signature` has the labels of the variants whose failure has the
    bug's error. `caveats` are reasons why the run might pass although the bug is there.
    """

    def meets(claim: Claim, finding: Finding) -> bool:
        if not claim_matches(claim, finding):
            return False
        if finding.spec is not COMPLETES:
            return True
        if bug and bug.error:
            return finding.label in with_signature
        # With no error to go by, a failure that the reference shares is more likely a broken case than the bug.
        reference = next(other for other in findings if other.cell == finding.cell)
        return finding is reference or reference.result != "violated"

    violated = [finding for finding in findings if finding.result == "violated"]
    claims = {claim: candidates(claim, findings) for claim in (bug.claims if bug else [])}
    unmet = [claim for claim in claims if not any(meets(claim, finding) for finding in claims[claim])]
    if claims and not unmet:
        unclaimed = [finding for finding in violated if all(finding not in claims[claim] for claim in claims)]
        also = f"; also violated: {_names(unclaimed)}" if unclaimed else ""
        return "reproduced", f"every failure in the report was reproduced{also}"

    undecided_claims = [finding for claim in unmet for finding in claims[claim] if finding.result == "inconclusive"]
    crashed = any(finding.spec is COMPLETES for finding in violated)
    cell_was_left_out = any(not claims[claim] for claim in unmet)
    if violated and (crashed or not (undecided_claims or cell_was_left_out)):
        if bug and bug.error and crashed and any(claim.spec is COMPLETES for claim in unmet):
            return "failed_differently", f"the failure is not the report's, which says '{bug.error}'"
        return "failed_differently", _how_it_differs(violated, {claim: claims[claim] for claim in unmet})

    if undecided := [finding for finding in findings if finding.result == "inconclusive"]:
        unfinished = [finding for finding in undecided if finding.spec is COMPLETES]
        return "inconclusive", f"could not decide {_names(unfinished or undecided_claims or undecided)}"
    if cell_was_left_out:
        return "inconclusive", "a cell that the report's claims need was not run"
    if caveats:
        return "inconclusive", f"every invariant held, but {listing(caveats)}"
    return "not_reproduced", "every invariant held"


def _how_it_differs(violated: list[Finding], unmet: dict[Claim, list[Finding]]) -> str:
    """Return how the violations differ from the claims that they do not meet, each given with its candidates."""
    for claim, findings in unmet.items():
        wanted = [f"'{text}'" for text in (claim.says, claim.code, claim.tensor) if text]
        if wanted and any(finding in violated for finding in findings):
            return f"{claim.check} is violated, but not as in the report, which says {listing(wanted)}"
    unseen = f"; claimed but not seen: {listing(dict.fromkeys(claim.check for claim in unmet))}" if unmet else ""
    return f"violated: {_names(violated)}{unseen}"


def _names(findings: list[Finding]) -> str:
    """Return a phrase that lists the checks of the findings by variant, or counts the variants if there are many."""
    labels = dict.fromkeys(finding.label for finding in findings)
    if len(labels) > 3:
        return f"{listing(dict.fromkeys(finding.check for finding in findings))} for {len(labels)} variants"
    checks = {label: [finding.check for finding in findings if finding.label == label] for label in labels}
    return ", ".join(f"{listing(checks[label])} for {label}" for label in labels)
