"""Renders JUnit XML, with a test suite for each case and a test for each finding."""

import time
from collections.abc import Callable
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from repro.registry.checks import COMPLETES
from repro.report import markdown
from repro.report.redacted import RedactedReport
from repro.report.view import CaseRow, SuiteResult, with_role
from repro.results.finding import Finding
from repro.utils.text import printable


def render_run(report: RedactedReport) -> str:
    """Return a document with the one test suite of a run."""
    return _document([_testsuite_of_run(report)])


def render_suite(suite: SuiteResult) -> str:
    """Return a document with a test suite for each case, including those that did not run."""
    ran = {name: _testsuite_of_run(RedactedReport.of(result)) for name, result in suite.runs.items()}
    rows = suite.summary.cases
    return _document([ran[row.case] if row.case in ran else _skipped_testsuite(row, suite.redact) for row in rows])


def _testsuite_of_run(report: RedactedReport) -> Element:
    verdict, details = report.result.verdict, report.result.details
    properties = {
        "title": report.result.description.title,
        "status": verdict.status,
        "as_expected": str(verdict.as_expected).lower(),
        "scale": verdict.scale,
        "stack_match": verdict.stack_match,
        "rehearsal": verdict.rehearsal and ("worked" if verdict.rehearsal.ok else "failed"),
        "cause": report.view.cause,
        "rerun": report.rerun,
    }
    redacted = {name: report.line(value) for name, value in properties.items() if value}
    tests = [_testcase(report, finding) for finding in verdict.findings]
    output = markdown.render_run(report)
    return _testsuite(report.line(verdict.case), redacted, tests, output, details.began, details.seconds)


def _testcase(report: RedactedReport, finding: Finding) -> Element:
    """Return the test of one finding. docs/reports.md has the table of which findings fail or are skipped."""
    verdict, name = report.result.verdict, with_role(finding.check, finding.role)
    test = Element("testcase", name=name, classname=report.line(f"{verdict.case}.{finding.label}"), time="0")
    summary = report.line(finding.summary)
    if finding.result == "violated":
        failure = verdict.failures.get(finding.label) if finding.spec is COMPLETES else None
        traceback = report.block(failure.stacks.get(failure.rank or 0, "")) if failure else ""
        SubElement(test, "failure", type="violated", message=summary).text = f"{summary}\n{traceback}".strip()
    elif finding.result == "inconclusive":
        SubElement(test, "skipped", message=summary)
    elif verdict.rehearsal:
        SubElement(test, "skipped", message=report.line(verdict.reason))
    elif _passes_misleadingly(report, finding):
        if report.view.warning:
            SubElement(test, "failure", type="unexpected_pass", message=report.view.warning).text = summary
        else:
            SubElement(test, "skipped", message=report.line(verdict.reason))
    return test


def _passes_misleadingly(report: RedactedReport, finding: Finding) -> bool:
    """Return whether a finding that held must not show as a pass.

    If every finding held, all tests would be green even though the case is undecided or its bug is unexpectedly gone.
    The findings that the bug report claims then carry that news, or all findings if it claims none.
    """
    verdict = report.result.verdict
    if verdict.as_expected or any(other.result != "held" for other in verdict.findings if other.role == "main"):
        return False
    return finding in (report.result.details.claimed or verdict.findings)


def _skipped_testsuite(row: CaseRow, redact: Callable[[str], str]) -> Element:
    """Return a test suite with one skipped test, for a case that did not run."""
    name = printable(redact(row.case))
    test = Element("testcase", name=COMPLETES.name, classname=name, time="0")
    SubElement(test, "skipped", message=printable(redact(row.reason)))
    return _testsuite(name, {"status": row.status}, [test], "", None, 0)


def _testsuite(
    name: str, properties: dict[str, str], tests: list[Element], output: str, began: float | None, seconds: float
) -> Element:
    start = time.gmtime()
    with suppress(OverflowError, OSError, ValueError):  # The time comes from the records, and may be any number.
        start = time.gmtime(began)
    suite = Element("testsuite", name=name.strip() or "case", package="repro", hostname="localhost", errors="0")
    suite.attrib |= {"timestamp": time.strftime("%Y-%m-%dT%H:%M:%S", start), "time": f"{seconds:.3f}"}
    suite.set("tests", str(len(tests)))
    for attribute, tag in (("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(test.find(tag) is not None for test in tests)))
    SubElement(suite, "properties").extend(Element("property", name=key, value=properties[key]) for key in properties)
    suite.extend(tests)
    SubElement(suite, "system-out").text = output
    SubElement(suite, "system-err")
    return suite


def _document(suites: list[Element]) -> str:
    root = Element("testsuites")
    for number, suite in enumerate(suites):
        suite.set("id", str(number))
        root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
