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


def deciding(findings: list[Finding], claims: list[Claim]) -> list[Finding]:
    """Return the findings that set the status: those of the main passes, or in place of one its repetition in float32.

    A violation in float32 always takes the place. So does a pass, but not for a claim: there is still a difference in
    the case's own dtype, and it might be the reported bug.
    """
    main = [finding for finding in findings if finding.role == "main"]
    claimed = [finding for claim in claims for finding in candidates(claim, main)]
    repeated = {(finding.label, finding.check): finding for finding in findings if finding.role == "float32"}

    def decisive(finding: Finding) -> Finding:
        again = repeated.get((finding.label, finding.check), finding)
        clears = again.result == "held" and finding.result == "inconclusive" and finding not in claimed
        return again if again.result == "violated" or clears else finding

    return list(map(decisive, main))


def decide(
    findings: list[Finding], bug: Bug | None, with_signature: set[str], caveats: list[str]
) -> tuple[Status, str]:
    """Return the status of a run and the reason for it.

    `findings` are the deciding ones. `with_signature` has the labels of the variants whose failure has the
    bug's error. `caveats` are reasons why the run might pass although the bug is there.
    """
    violated = [finding for finding in findings if finding.result == "violated"]
    if bug and bug.unknown:
        undecided = [finding for finding in findings if finding.result == "inconclusive"]
        outcome = f"violated: {_names(violated)}" if violated else "every invariant held"
        outcome = f"could not decide {_names(undecided)}" if undecided and not violated else outcome
        return "inconclusive", f"{outcome}; the case does not say what goes wrong, so state that under `bug`"
    claims = {claim: candidates(claim, findings) for claim in (bug.claims if bug else [])}

    def shows(claim: Claim, finding: Finding) -> bool:
        lacks_signature = finding.spec is COMPLETES and bug and bug.signature and finding.label not in with_signature
        return claim_matches(claim, finding) and not lacks_signature

    def is_shared(claim: Claim, finding: Finding) -> bool:
        """Return whether the reference fails in the same way, although no claim says that it does."""
        reference = next(other.label for other in findings if other.cell == finding.cell)
        failures = (other for other in violated if other.label == reference and shows(claim, other))
        return any(all(failure not in claimed for claimed in claims.values()) for failure in failures)

    def meets(claim: Claim, finding: Finding) -> bool:
        return shows(claim, finding) and not is_shared(claim, finding)

    unmet = [claim for claim in claims if not any(meets(claim, finding) for finding in claims[claim])]
    if claims and not unmet:
        unclaimed = [finding for finding in violated if all(finding not in claims[claim] for claim in claims)]
        also = f"; also violated: {_names(unclaimed)}" if unclaimed else ""
        only_finer = [finding for finding in violated if finding.role == "float32" and finding not in unclaimed]
        how = f"; {_names(only_finer)} could be told from rounding only in float32" if only_finer else ""
        return "reproduced", f"every failure in the report was reproduced{how}{also}"

    undecided_claims = [finding for claim in unmet for finding in claims[claim] if finding.result == "inconclusive"]
    crashed = any(finding.spec is COMPLETES for finding in violated)
    cell_was_left_out = any(not claims[claim] for claim in unmet)
    if violated and (crashed or not (undecided_claims or cell_was_left_out)):
        if shared := [finding for claim in unmet for finding in claims[claim] if shows(claim, finding)]:
            return (
                "failed_differently",
                f"{_names(shared)} is violated, but so is the reference's, unlike in the report",
            )
        if bug and bug.signature and crashed and any(claim.spec is COMPLETES for claim in unmet):
            return "failed_differently", f"the failure is not the report's, which says {bug.signature}"
        return "failed_differently", _how_it_differs(violated, {claim: claims[claim] for claim in unmet})

    if undecided := [finding for finding in findings if finding.result == "inconclusive"]:
        unfinished = [finding for finding in undecided if finding.spec is COMPLETES]
        return "inconclusive", f"could not decide {_names(unfinished or undecided_claims or undecided)}"
    if cell_was_left_out:
        return "inconclusive", "a cell that the report's claims need was not run"
    if caveats:
        return "inconclusive", f"every invariant held, but {listing(caveats)}"
    in_float32 = [finding for finding in findings if finding.role == "float32"]
    return "not_reproduced", "every invariant held" + (f"; {_names(in_float32)} only in float32" if in_float32 else "")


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
