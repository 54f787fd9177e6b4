"""Words the result of a triage: its answer in a few sentences, a reply to post, and its JSON."""

import shlex
from collections.abc import Iterator
from typing import Any

from repro.importer.script_output import is_generated_code
from repro.protocol.io import to_jsonable
from repro.report.comment import fit_comment
from repro.report.markdown import escape, fenced, folded, output_blocks, render_run
from repro.report.redacted import RedactedReport
from repro.run.folder import RunResult
from repro.triage.run import Triage
from repro.utils.text import listing

REPLY = "reply.md"
_ONLY_ON_REAL_GPUS = (
    "A real GPU could still show a fault in a CUDA kernel, in NCCL or in the GPU code of a compiler, a race between "
    "streams, or a value that depends on the GPU's own random numbers."
)


def triage_data(triage: Triage) -> dict[str, Any]:
    """Return what `--json` prints: the first verdict, with the case's file and the result on the newest versions."""
    newest = triage.newest and {"status": triage.newest.verdict.status, "versions": triage.versions(triage.newest)}
    return dict(to_jsonable(triage.reported.verdict)) | {"case_file": str(triage.case_file), "newest": newest}


def answer(triage: Triage) -> list[str]:
    """Return the answer to the report as plain sentences, of which the first is the headline."""
    sentences = [_sentence(triage, triage.reported, "the reporter's versions")]
    statuses = [result.verdict.status for result in (triage.reported, triage.newest) if result]
    if triage.newest:
        on_newest = f"on the newest versions, {_versions(triage, triage.newest)}"
        assessed_alike = bool(triage.reported.verdict.assessment) == bool(triage.newest.verdict.assessment)
        if sentences == [_sentence(triage, triage.newest, "the newest versions")]:
            sentences.append("There are no newer versions to try.")
        elif statuses == ["reproduced", "reproduced"] and assessed_alike:
            sentences.append(f"It is still there {on_newest}.")
        elif statuses == ["reproduced", "not_reproduced"]:
            sentences.append(f"It has gone since: it does not show {on_newest}.")
        elif statuses == ["reproduced", "inconclusive"] and _prints_another_listing(triage, triage.newest):
            sentences.append(f"The script prints other code {on_newest}; read it to tell whether the bug has gone.")
        else:
            sentences.append(_sentence(triage, triage.newest, "the newest versions"))
    if triage.newest_obstacle:
        sentences.append(f"The newest versions could not be tried: {triage.newest_obstacle.rstrip('.')}.")
    if assessment := triage.reported.verdict.assessment:
        sentences.append(assessment.summary)
    elif "reproduced" in statuses:
        sentences.append("This does not say whether that is a defect or a misuse.")
    elif triage.draft.case.get("bug", {}).get("unknown") and triage.versions(triage.reported):
        sentences.append("The report quotes no error and no output to check, so read what the script printed.")
    elif "gpu" in triage.draft.case and triage.versions(triage.reported):
        sentences.append(_ONLY_ON_REAL_GPUS)
    return sentences


def _prints_another_listing(triage: Triage, result: RunResult) -> bool:
    """Return whether the report quotes generated code, and a run finished without printing that code."""
    quoted = triage.draft.case.get("bug", {}).get("prints", [])
    return is_generated_code(quoted) and all(finding.result == "held" for finding in result.verdict.findings)


def bisect_command(triage: Triage) -> str | None:
    """Return the command that finds the release in which the bug went, if it has gone."""
    if not triage.newest or (triage.reported.verdict.status, triage.newest.verdict.status) != (
        "reproduced",
        "not_reproduced",
    ):
        return None
    before, after = triage.versions(triage.reported), triage.versions(triage.newest)
    moved = [name for name in before if after.get(name, before[name]) != before[name]]
    if not moved:
        return None
    package = "lightning-thunder" if "lightning-thunder" in moved else moved[0]
    words = ["--package", package, "--from", before[package], "--to", after[package]]
    return shlex.join(["repro", "bisect", str(triage.case_file), *words])


def reply_text(triage: Triage) -> str:
    """Return the Markdown to post: the answer, the script, the newest versions' result and the first run's report."""
    return fit_comment(_paragraphs(triage, RedactedReport.of(triage.reported)))


def _paragraphs(triage: Triage, report: RedactedReport) -> Iterator[str]:
    headline, *rest = (escape(report.line(sentence)) for sentence in answer(triage))
    yield " ".join([f"**{headline}**", *rest])
    stack = triage.draft.case.get("stack")
    if isinstance(stack, dict) and "stands_in_for" in stack:
        yield escape(report.line(f"Only published builds were run. They stand in for {stack['stands_in_for']}."))
    if command := bisect_command(triage):
        yield from ("This finds the release that fixed it:", fenced(report.line(command), "sh"))
    for name, text in triage.draft.case.get("texts", {}).items():
        is_stand_in = name == triage.draft.case.get("workload")
        title, origin = ("The model", "a stand-in for the reporter's") if is_stand_in else ("The script", "unchanged")
        yield folded(title, f"{escape(report.line(name))}, {origin}:\n\n{fenced(report.block(text), 'python')}")
    if triage.newest:
        yield _newest_run(triage, RedactedReport.of(triage.newest))
    yield render_run(report)


def _newest_run(triage: Triage, report: RedactedReport) -> str:
    """Return the evidence for what the answer says of the newest versions."""
    sentences = [_sentence(triage, report.result, "the newest versions"), report.view.cause or ""]
    paragraphs = [escape(report.line(" ".join(sentences))), *output_blocks(report)]
    return folded("On the newest versions", "\n\n".join(paragraphs))


def _sentence(triage: Triage, result: RunResult, whose: str) -> str:
    """Return what one run showed. Unless it reproduced the report, the sentence gives the reason."""
    verdict, where = result.verdict, f"on {_versions(triage, result) or whose}"
    if verdict.status == "reproduced":
        return f"Reproduced {where}, but it is only rounding." if verdict.assessment else f"Reproduced {where}."
    unfinished = (finding.summary for finding in verdict.findings if finding.result != "held")
    reason = next(unfinished, verdict.reason).rstrip(".")
    words = {
        "not_reproduced": "Not reproduced",
        "failed_differently": "Fails in another way",
        "inconclusive": "Undecided",
    }
    return f"{words[verdict.status]} {where}: {reason}."


def _versions(triage: Triage, result: RunResult) -> str:
    versions = triage.versions(result)
    return listing(f"{name} {version}" for name, version in versions.items()) if versions else ""
