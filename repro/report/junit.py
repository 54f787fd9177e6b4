"""JUnit XML: a suite for each case, and a test for each finding."""

import time
from collections.abc import Callable
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from repro.report.markdown import markdown
from repro.report.redacted import RedactedReport
from repro.report.summary import CaseRow, SuiteResult
from repro.results.finding import Finding
from repro.utils.text import printable


def junit(post: RedactedReport) -> str:
    return _document([_of_run(post)])


def overview_junit(overview: SuiteResult) -> str:
    ran = {name: _of_run(RedactedReport.of(judged)) for name, judged in overview.runs.items()}
    lines = overview.summary.cases
    return _document([ran[each.case] if each.case in ran else _not_run(each, overview.scrub) for each in lines])


def _of_run(post: RedactedReport) -> Element:
    verdict, details = post.judged.verdict, post.judged.details
    properties = {
        "title": post.judged.description.title,
        "status": verdict.status,
        "as_expected": str(verdict.as_expected).lower(),
        "scale": verdict.scale,
        "stack_match": verdict.stack_match,
        "cause": post.sheet.cause,
        "rerun": post.rerun,
    }
    stated = {name: post.line(value) for name, value in properties.items() if value}
    tests = [_test(post, each) for each in verdict.findings]
    return _suite(post.line(verdict.case), stated, tests, markdown(post), details.began, details.seconds)


def _test(post: RedactedReport, finding: Finding) -> Element:
    verdict, name = post.judged.verdict, finding.check + " (control)" * (finding.role == "control")
    test = Element("testcase", name=name, classname=post.line(f"{verdict.case}.{finding.label}"), time="0")
    summary, failure = post.line(finding.summary), verdict.failures.get(finding.label)
    if finding.result == "violated":
        trace = failure.stacks.get(failure.rank or 0, "") if failure and finding.check == "completes" else ""
        SubElement(test, "failure", type="violated", message=summary).text = f"{summary}\n{post.block(trace)}".strip()
    elif finding.result == "inconclusive":
        SubElement(test, "skipped", message=summary)
    elif _passes_misleadingly(post, finding):
        if post.sheet.warning:
            SubElement(test, "failure", type="unexpected_pass", message=post.sheet.warning).text = summary
        else:
            SubElement(test, "skipped", message=post.line(verdict.reason))
    return test


def _passes_misleadingly(post: RedactedReport, finding: Finding) -> bool:
    """Every test would be green, though the case is undecided or its bug is gone unasked."""
    verdict = post.judged.verdict
    if verdict.as_expected or any(each.result != "held" for each in verdict.findings if each.role == "main"):
        return False
    return finding in (post.judged.details.claimed or verdict.findings)


def _not_run(line: CaseRow, scrub: Callable[[str], str]) -> Element:
    name = printable(scrub(line.case))
    test = Element("testcase", name="completes", classname=name, time="0")
    SubElement(test, "skipped", message=printable(scrub(line.reason)))
    return _suite(name, {"status": line.status}, [test], "", None, 0)


def _suite(
    name: str, properties: dict[str, str], tests: list[Element], output: str, began: float | None, seconds: float
) -> Element:
    when = time.gmtime()
    with suppress(OverflowError, OSError, ValueError):
        when = time.gmtime(began)
    suite = Element("testsuite", name=name.strip() or "case", package="repro", hostname="localhost", errors="0")
    suite.attrib |= {"timestamp": time.strftime("%Y-%m-%dT%H:%M:%S", when), "time": f"{seconds:.3f}"}
    suite.set("tests", str(len(tests)))
    for attribute, tag in (("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(each.find(tag) is not None for each in tests)))
    SubElement(suite, "properties").extend(Element("property", name=k, value=v) for k, v in properties.items())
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
