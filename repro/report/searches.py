"""Words the result of `repro bisect`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from repro.report.markdown import code, table
from repro.utils.redact import Redactor
from repro.utils.text import count, listing, printable

if TYPE_CHECKING:
    from repro.search.builds import Bisected, Probed

_OUTCOMES = {"shows": "shows the bug", "passes": "passes", "differs": "fails in another way", "unknown": "undecided"}
_MAX_QUOTED_LENGTH = 400


def bisected_text(bisected: "Bisected", command: str, redact: Redactor) -> str:
    """Return the result of a bisection: the answer, a table of the probes, and the command that repeats it."""
    # Long texts are redacted before they are cut, because half of a secret would not be recognised.
    probes = [replace(probe, reason=redact(probe.reason)) for probe in bisected.probes]
    rows = []
    for probe in probes:
        outcome = _OUTCOMES[probe.outcome]
        if probe.layers:
            outcome += f" at {count(probe.layers, 'layer')}"
        if probe.outcome in ("differs", "unknown") or bisected.kind == "no_change":
            outcome += f": {_quoted(probe.reason)}"
        rows.append([_quoted(probe.build), str(probe.date or ""), outcome])
    paragraphs = [_bisect_answer(bisected), table(["Build", "Date", "Result"], rows)]
    if cause := next((probe.reason for probe in probes if probe.outcome == "shows" and not probe.layers), None):
        paragraphs.append(f"Where it shows: {_quoted(cause)}")
    return redact("\n\n".join([*paragraphs, f"At scale {bisected.scale}, by {_quoted(redact(command))}"]))


def _bisect_answer(bisected: "Bisected") -> str:
    """Return the sentence that says in which build the bug came or went, or why there is none."""
    package = f"{bisected.package} " if bisected.package else ""
    if bisected.before and bisected.after:
        dated = {probe.build: _dated_build(probe) for probe in bisected.probes}
        before, after = dated[bisected.before], dated[bisected.after]
        change, state_before = ("came", "passes") if bisected.kind == "break" else ("was fixed", "still has it")
        where = f"in {package}{after}. The build before it, {before}, {state_before}."
        if bisected.untested:
            between = count(len(bisected.untested), "build")
            where = f"after {package}{before}, and by {after}. The {between} between could not be judged."
        return f"The bug of {_quoted(bisected.case)} {change} {where}"
    if bisected.kind == "no_change":
        state = "pass" if bisected.probes[0].outcome == "passes" else "show the bug"
        return f"Nothing to bisect: {package}{listing(map(_dated_build, bisected.probes))} both {state}."
    return "Nothing was bisected: each end must either pass or show the bug."


def _dated_build(probe: "Probed") -> str:
    return f"{_quoted(probe.build)} ({probe.date})" if probe.date else _quoted(probe.build)


def _quoted(text: str) -> str:
    """Return the text as one line of inline code, cut short if it is long."""
    line = printable(" ".join(text.split()))
    return code(line if len(line) <= _MAX_QUOTED_LENGTH else f"{line[:_MAX_QUOTED_LENGTH]}...")
