"""From findings and claims to a status."""

from collections.abc import Mapping

from repro.case.invariants import Bug, Claim
from repro.results.finding import Finding, Status
from repro.utils.text import listing


def candidates(claim: Claim, findings: list[Finding]) -> list[Finding]:
    """The findings that could meet a claim. The first finding of a cell is its reference's."""
    found = []
    for cell in dict.fromkeys(each.cell for each in findings if claim.cell in (None, each.cell)):
        own = [each for each in findings if each.cell == cell]
        variants = list(dict.fromkeys(each.variant for each in own))
        names = [claim.variant] if claim.variant else variants[1:] or variants
        found += [each for each in own if each.check == claim.check and each.variant in names]
    return found


def decide(
    findings: list[Finding],
    bug: Bug | None,
    with_signature: set[str],
    doubts: list[str],
    quoted: Mapping[Finding, str] | None = None,
) -> tuple[Status, str]:
    """The status and the reason for it.

    `findings` are the main ones. `with_signature` names the variants whose failure has the bug's signature.
    `doubts` are reasons why this run might pass though the bug is there. `quoted` has the errors behind findings.
    """

    def meets(finding: Finding, claim: Claim) -> bool:
        if (
            claim.says
            and claim.says.casefold() not in f"{finding.summary}\n{(quoted or {}).get(finding, '')}".casefold()
        ):
            return False
        if finding.result != "violated" or finding.check != "completes":
            return finding.result == "violated"
        if bug and bug.error:
            return finding.label in with_signature
        # With no signature to go by, a failure that the reference shares is more likely a broken case.
        reference = next(each for each in findings if each.cell == finding.cell)
        return finding is reference or reference.result != "violated"

    violated = [each for each in findings if each.result == "violated"]
    claims = [(claim, candidates(claim, findings)) for claim in (bug.claims if bug else [])]
    unmet = [(claim, found) for claim, found in claims if not any(meets(each, claim) for each in found)]
    if claims and not unmet:
        further = [each for each in violated if all(each not in found for _, found in claims)]
        also = f"; violated besides: {_names(further)}" if further else ""
        return "reproduced", f"all that the report claims is violated{also}"

    open_claims = [each for _, found in unmet for each in found if each.result == "inconclusive"]
    crashed = any(each.check == "completes" for each in violated)
    left_out = any(not found for _, found in unmet)
    if violated and (crashed or not (open_claims or left_out)):
        if bug is None:
            return "failed_differently", f"violated: {_names(violated)}"
        if bug.error and crashed and any(claim.check == "completes" for claim, _ in unmet):
            return "failed_differently", f"the failure is not the report's, which says '{bug.error}'"
        for claim in (claim for claim, found in unmet if claim.says and any(each in violated for each in found)):
            return (
                "failed_differently",
                f"{claim.check} is violated, but not as in the report, which says '{claim.says}'",
            )
        missing = listing(dict.fromkeys(claim.check for claim, _ in unmet))
        return "failed_differently", f"violated: {_names(violated)}; claimed but not seen: {missing}"

    if undecided := [each for each in findings if each.result == "inconclusive"]:
        blocked = [each for each in undecided if each.check == "completes"]
        return "inconclusive", f"could not decide {_names(blocked or open_claims or undecided)}"
    if left_out:
        return "inconclusive", "a cell that the report's claims need was not run"
    if doubts:
        return "inconclusive", f"every invariant held, but {listing(doubts)}"
    return "not_reproduced", "every invariant held"


def _names(findings: list[Finding]) -> str:
    labels = dict.fromkeys(each.label for each in findings)
    if len(labels) > 3:
        return f"{listing(dict.fromkeys(each.check for each in findings))} for {len(labels)} variants"
    by_variant = {name: [each.check for each in findings if each.label == name] for name in labels}
    return ", ".join(f"{listing(checks)} for {name}" for name, checks in by_variant.items())
