"""What bisect and shrink found, in words."""

from dataclasses import replace

from repro.report.markdown import code, table
from repro.search.builds import Bisected, Probed
from repro.search.minimize import Smallest
from repro.utils.redact import Redactor
from repro.utils.text import count, listing, printable

_OUTCOMES = {"shows": "shows the bug", "passes": "passes", "differs": "fails in another way", "unknown": "undecided"}


def bisected_text(found: Bisected, command: str, scrub: Redactor) -> str:
    """Markdown, to paste into the issue."""
    probes = [replace(each, reason=scrub(each.reason)) for each in found.probes]  # Before a cut can halve a secret.
    return scrub(_bisected(replace(found, probes=probes), scrub(command)))


def _bisected(found: Bisected, command: str) -> str:
    by_name = {each.build: each for each in found.probes}
    what = f"{found.package} " if found.package else ""
    if found.before and found.after:
        before, after = (_dated(by_name[each]) for each in (found.before, found.after))
        verb, was = ("came", "passes") if found.kind == "break" else ("was fixed", "still has it")
        where = f"in {what}{after}. The build before it, {before}, {was}."
        if found.untested:
            between = count(len(found.untested), "build")
            where = f"after {what}{before}, and by {after}. The {between} between could not be judged."
        answer = f"The bug of {_code(found.case)} {verb} {where}"
    elif found.kind == "no_change":
        ends = listing(_dated(each) for each in found.probes)
        answer = (
            f"Nothing to bisect: {what}{ends} both {'pass' if found.probes[0].outcome == 'passes' else 'show the bug'}."
        )
    else:
        answer = "Nothing was bisected: each end must either pass or show the bug."
    rows = []
    for each in found.probes:
        why = f": {_code(each.reason)}" * (each.outcome in ("differs", "unknown") or found.kind == "no_change")
        depth = f" at {count(each.layers, 'layer')}" if each.layers else ""
        rows.append([_code(each.build), str(each.date or ""), _OUTCOMES[each.outcome] + depth + why])
    lines = [answer, "", table(["Build", "Date", "Result"], rows)]
    if cause := next((each.reason for each in found.probes if each.outcome == "shows" and not each.layers), None):
        lines += ["", f"Where it shows: {_code(cause)}"]
    return "\n".join([*lines, "", f"At scale {found.scale}, by {_code(command)}"])


def _dated(probed: Probed) -> str:
    return _code(probed.build) + (f" ({probed.date})" if probed.date else "")


def _code(text: str) -> str:
    line = printable(" ".join(text.split()))
    return code(line if len(line) <= 400 else f"{line[:400]}...")


def smallest_text(found: Smallest) -> str:
    state = "" if found.finished else "; it stopped early, and the same command goes on from here"
    lines = [f"Wrote {found.file}, after {count(found.probes, 'probe')} at scale {found.scale}{state}"]
    reduced = [
        f"{name}: {change}" if " -> none" not in change else f"without {change.removesuffix(' -> none')}"
        for name, change in found.reduced.items()
    ]
    for heading, entries in (
        ("Reduced", reduced),
        ("Necessary", found.necessary),
        ("Not known to be necessary", found.undecided),
    ):
        lines += [heading, *(f"  {printable(str(each))}" for each in entries)] if entries else []
    return "\n".join(lines)
