"""`reload`: the exported state loads strictly into a plain model, which then has the trained weights."""

import re
from dataclasses import replace

from repro.analysis.comparison import equal
from repro.protocol import records
from repro.results.failures import first_failure, kind_of
from repro.results.finding import CheckResult, Inconclusive
from repro.results.reader import PassRecords


def reload(trained: PassRecords) -> CheckResult:
    launched, path = trained.launched, trained.folders[0] / records.RELOAD
    if not path.exists() and (launched.launch.ended, launched.launch.code) != ("exited", 0):
        raise Inconclusive(f"the export did not finish: {first_failure(launched).summary}")
    found = launched.read(records.ReloadRecord, path)
    if error := found.export_error or found.load_error:
        if found.unsupported or kind_of(error) != "crash":
            raise Inconclusive(f"{found.method} met a limit of this stack or machine: {error}")
        return replace(_refused(found, trained), quoted=error)
    ended, loaded = trained.snapshot("end"), trained.snapshot("reloaded")
    if not loaded or not all(each.finite() for each in ended.values()):
        raise Inconclusive("the trained weights are not finite, or the loaded ones were not recorded")
    ended = ended | {name: each for name, each in trained.snapshot("end_buffers").items() if each.finite()}
    if wrong := [name for name in ended if name in loaded and not equal(loaded[name], ended[name])]:
        summary = (
            f"{found.method} loads, but {len(wrong)} of {len(ended)} tensors are not the trained ones, {wrong[0]} first"
        )
        return _violated(summary, len(wrong), wrong[0])
    return CheckResult(
        "held", f"{found.method} loads strictly, and gives all {len(loaded)} trained tensors", 0, 0, "exact"
    )


def _refused(found: records.ReloadRecord, trained: PassRecords) -> CheckResult:
    if found.export_error:
        return _violated(f"{found.method} fails: {_one_line(found.export_error)}", 1, None)
    problems = [f"Missing key {name}{_tie(name, trained)}" for name in found.missing]
    problems += [f"Unexpected key {name}" for name in found.unexpected]
    problems += [f"size mismatch for {name}: {ours}, not {wanted}" for name, (ours, wanted) in found.shapes.items()]
    names = [*found.missing, *found.unexpected, *found.shapes]
    firsts = {each.split()[0]: each for each in reversed(problems)}
    text = "; ".join(reversed(firsts.values())) or _one_line(found.load_error or "")
    more = f" (and {len(problems) - len(firsts)} more)" * (len(problems) > len(firsts))
    return _violated(f"a plain model refuses {found.method}: {text}{more}", len(problems) or 1, next(iter(names), None))


def _tie(name: str, trained: PassRecords) -> str:
    start, end = trained.snapshot("start"), trained.snapshot("end")
    if name not in start or name not in end or equal(start[name], end[name]):
        return ""
    twins = (each for each in end if each != name and each in start and equal(end[each], end[name]))
    return next((f", which is tied to {each}" for each in twins if equal(start[each], start[name])), "")


def _one_line(error: str) -> str:
    return re.sub(r"\s+", " ", error)[:400]


def _violated(summary: str, number: int, tensor: str | None) -> CheckResult:
    return CheckResult("violated", summary, number, 0, "exact", None, tensor, "export")
