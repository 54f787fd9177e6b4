import pytest

from repro.case.invariants import Bug
from repro.results.finding import Finding
from repro.verdict.status import decide

RESULTS = {"+": "held", "!": "violated", "?": "inconclusive"}


def status(findings, bug=None, with_signature=()):
    """Return the status for findings written like `b.loss!`: variant, check and result. The reference is `a`."""
    parsed = [(*word[:-1].split("."), RESULTS[word[-1]]) for word in findings.split()]
    rows = [Finding(check, variant, None, "main", result, "", None, None) for variant, check, result in parsed]
    rows.sort(key=lambda finding: finding.variant)
    if rows[0].variant != "a":
        rows.insert(0, Finding("completes", "a", None, "main", "held", "", None, None))
    return decide(rows, bug and Bug.model_validate(bug), set(with_signature), [])[0]


@pytest.mark.parametrize(
    ("findings", "violates", "expected"),
    [
        ("b.loss+", None, "not_reproduced"),
        ("b.loss!", None, "failed_differently"),
        ("b.loss+ b.weights?", None, "inconclusive"),
        ("b.loss! b.weights?", None, "failed_differently"),
        ("b.loss! b.weights!", ["loss"], "reproduced"),
        ("b.loss! b.weights?", ["loss"], "reproduced"),
        ("b.loss+ c.loss!", ["loss"], "reproduced"),
        ("b.loss+ c.loss!", [{"check": "loss", "variant": "b"}], "failed_differently"),
        ("b.loss! b.weights+", ["loss", "weights"], "failed_differently"),
        ("b.loss! b.weights?", ["loss", "weights"], "inconclusive"),
        ("b.loss+ c.loss?", ["loss"], "inconclusive"),
        ("b.completes! b.loss?", ["loss"], "failed_differently"),
        ("b.completes? b.loss?", ["loss"], "inconclusive"),
        ("a.completes! b.completes+", ["completes"], "failed_differently"),
        ("a.completes! b.completes!", ["completes"], "failed_differently"),
        ("b.loss!", [{"check": "loss", "cell": "not-run"}], "inconclusive"),
        ("a.completes!", ["completes"], "reproduced"),
        ("b.loss+", ["loss"], "not_reproduced"),
        ("a.finite! b.finite!", ["finite"], "failed_differently"),
        ("a.finite! b.finite!", [{"check": "finite", "variant": "b"}], "failed_differently"),
        ("a.finite! b.finite!", [{"check": "finite", "variant": name} for name in "ab"], "reproduced"),
        ("a.finite+ a.reload! b.finite!", ["finite"], "reproduced"),
    ],
)
def test_status(findings, violates, expected):
    assert status(findings, violates and {"violates": violates}) == expected


def test_a_crash_must_carry_the_signature_in_the_variant_that_meets_the_claim():
    bug = {"error": "unhashable"}
    assert status("a.completes+ b.completes!", bug, with_signature="b") == "reproduced"
    assert status("a.completes! b.completes!", bug, with_signature="a") == "failed_differently"
    assert status("a.completes! b.completes!", bug, with_signature="ab") == "failed_differently"
    assert status("a.completes! b.completes!", bug, with_signature="b") == "reproduced"
